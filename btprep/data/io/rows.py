from btprep.data.io.format import Format
from btprep.data.io.sniff import sniff


def column_groups(table, options):
    return sniff(table, options, Format(), []).groups
