"""A walk-forward study of daily futures by `Direct`, with every cost, beside plain rules on the same market.

    python benchmarks/futures.py FOLDER [--rules]

FOLDER holds futures.csv.gz (time, symbol, close, raw_close, carry, contract), futures_terms.csv (symbol, currency,
multiplier, unit_fee, spread) and futures_rates.csv. Each fit has all the earlier bars, and trades for two years.
"""
