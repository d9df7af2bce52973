import codecs


def decode_text(data: bytes) -> str:
    """Text as an editor on any system may have saved it.

    Raises UnicodeError unless it is UTF-8 or UTF-16.
    """
    marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if marked else "utf-8-sig").replace("\r\n", "\n")
