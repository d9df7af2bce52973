import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Text as an editor on any system may have saved it, in UTF-8, UTF-16 or UTF-32.

    `errors` is as in `bytes.decode`, so by default bad bytes raise UnicodeError.
    """
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n")
