"""One codec for each encoding, and the table that finds them. Nothing outside this package names an encoding."""

from rlrecord.format.codecs.arrays import BytesCodec, FixedListCodec, ListCodec, ScalarCodec
from rlrecord.format.codecs.base import Codec
from rlrecord.format.codecs.strings import JsonCodec, TextCodec
from rlrecord.format.layout import Form

#: By encoding, from the general to the special: a leaf goes to the last codec that takes it.
CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (ListCodec(), FixedListCodec(), ScalarCodec(), BytesCodec(), TextCodec(), JsonCodec())
}


def codec_for(form: Form) -> Codec:
    """The codec that writes leaves of this form. Reading goes by `Column.codec`, which is what the file says."""
    return next(codec for codec in reversed(CODECS.values()) if codec.takes(form))
