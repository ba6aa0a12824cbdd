"""A short way to write the layers of a case that is a whole net."""


def layer(kind, bottoms, tops, fields="", name=None):
    """Bottoms and tops are names with spaces between. The layer is named after its type unless `name` is given."""
    ends = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name or kind}" type: "{kind}" {" ".join(ends)} {fields} }}\n'
