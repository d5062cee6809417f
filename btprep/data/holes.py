from btprep.data.calendar import GAP, TradingCalendar  # noqa: F401
