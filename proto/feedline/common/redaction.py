"""Removes credentials from text that is about to become a log record, an error or a metric."""

import re

# The first alternative is a password with an unescaped slash, which a port must not be taken for.
_USERINFO = re.compile(
    r"""://(?:[^\s/:@"\[]{0,256}:(?!\d*/)[^\s"@/]{0,256}/[^\s"@]{0,1024}|[^\s/"]{0,8192})@"""
)
# Only a web URL has a query without "=". In other URLs, a lone "?" is a wildcard.
_WEB_QUERY = re.compile(r"""(https?://[^\s"?]{0,2048})\?[^\s"]*[^\s"',.:;)>\]]""", re.IGNORECASE)
_QUERY = re.compile(r"""\?[\w.%-]+=(?:[^\s"]*[^\s"',.:;)>\]])?""")
_HEADER_COLLECTION = re.compile(r"<CIMultiDict.*")
_SECRET_HEADER = re.compile(
    r"""((?:authorization|cookie|api-key|-token|customer-key)['"]\s*[:,]\s*b?(['"]))"""
    r"""(?:(?!\2).)*""",
    re.IGNORECASE,
)
# As botocore logs the steps of signing a request.
_SIGNING_LINE = re.compile(r"^(x-amz-[\w-]*(?:token|customer-key):|Signature:\n).*", re.MULTILINE)


def redact_secrets(text: str) -> str:
    """Returns `text` without URLs' passwords and queries, and without credentials in headers."""
    text = _USERINFO.sub(_redact_userinfo, text)
    text = _QUERY.sub("", _WEB_QUERY.sub(r"\1", text))
    text = _HEADER_COLLECTION.sub("<redacted>", text)
    return _SIGNING_LINE.sub(r"\1<redacted>", _SECRET_HEADER.sub(r"\1<redacted>", text))


def _redact_userinfo(match: re.Match[str]) -> str:
    # A web URL's user name may be a token. Elsewhere it may be part of the address: abfss:// puts
    # the container there.
    scheme_suffix = match.string[max(match.start() - 5, 0) : match.start()].lower()
    has_secret = ":" in match[0][1:] or scheme_suffix.endswith(("http", "https"))
    return "://" if has_secret else match[0]
