"""What neither a cache nor a message may hold: the password or signature in an address, and the user's home folder."""

import json
import os
import posixpath
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

# It ends at a quote or a backslash, so that it can be taken out of JSON too.
_ADDRESS = re.compile(r'(?<=\w://)(?:[^\s"<>\\]|\\u[0-9a-f]{4})++')
_LOGIN = re.compile(r"^[^/?#]*@")
_PARAMETER = re.compile(r"[?&#][^?&#=]*=[^?&#]*")
_SECRET = re.compile(
    r""".(?:amp;)?(?:
          [^=]*(?:signature|token|credential|secret|passw(?:or)?d|hmac|api[-_]?key|access[-_]?(?:key|id))[^=]*=
        | (?:sig|auth|auth_key|jwt|key-pair-id)=
        | (?:s|hm|oh)=[\w-]{32}  # of imgix, Discord and Meta
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_HOMES = "(?:home|Users)"  # the folders that hold everybody's home folder
_ANY_HOME = re.compile(rf"(?:.*?/)??{_HOMES}/[^/]+/")
_FILE_ADDRESS = r"(?i:file):(?://(?:[\w.-]*(?=/))?)?"  # before the path, with or without a host
_ROOT = re.compile(r"(?:[A-Za-z]:|\.\.|~)?/")


def without_secrets(text: str) -> str:
    """Take the passwords and signatures out of every address in a text. The rest still tells one from another."""
    return _ADDRESS.sub(_public_address, text) if "://" in text and ("@" in text or "=" in text) else text


def redacted(options: dict[str, Any]) -> dict[str, Any]:
    """Return JSON values whose addresses have no secrets."""
    text = json.dumps(options)
    return options if (public := without_secrets(text)) == text else json.loads(public)


def redacted_metadata(text: str) -> str:
    """Edit JSON so that its addresses have no secrets, and its paths begin at `~` rather than at a home folder."""
    has_path = '"/' in text or ":\\\\" in text or "/Users/" in text
    has_address = ":/" in text and "file:/" in text.lower()
    if has_path or has_address:
        in_path, in_address = _home_patterns(os.path.expanduser("~"))
        text = in_path.sub('"~', text) if has_path else text
        text = in_address.sub("file://~", text) if has_address else text
    return without_secrets(text)


def is_outside(path: str) -> bool:
    """Tell whether a row's path is a full one on any system, an address, or one that leads upwards."""
    return "://" in path or _ROOT.match(path.replace("\\", "/")) is not None


def public_name(path: str, root: str) -> str:
    """Name a file outside the folder `root`: from the folder that holds both, and without anybody's home folder."""
    if scheme := re.match(_FILE_ADDRESS, path):
        path = unquote(path[scheme.end() :])
    if "://" in path:
        return without_secrets(path)
    path = posixpath.normpath(path.replace("\\", "/"))
    while root and not path.startswith(f"{root}/"):
        root = root.rpartition("/")[0]
    name = path[max(len(home_folder(path)), len(root)) :]
    while start := _ROOT.match(name):
        name = name[start.end() :]
    return name


def home_folder(path: str) -> str:
    """Return the start of a full path that is somebody's home folder, with its slash. Most paths have none."""
    own = os.path.expanduser("~").replace("\\", "/").rstrip("/")
    if own and path.startswith(f"{own}/"):
        return f"{own}/"
    match = _ANY_HOME.match(path)
    return match[0] if match else ""


def _public_address(match: re.Match[str]) -> str:
    address, is_web = match[0], match.string.endswith(("http://", "https://"), 0, match.start())
    # A bare name is a token on the web. Elsewhere it is a user, or Azure's container.
    if (login := _LOGIN.match(address)) and (is_web or ":" in login[0]):
        address = address[login.end() :]
    public = _PARAMETER.sub(lambda each: "" if _SECRET.match(each[0]) else each[0], address)
    return public.replace("&", "?", 1) if "?" in address and "?" not in public else public


@lru_cache(maxsize=1)
def _home_patterns(own: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return patterns for a home folder in JSON: at the start of a string, and in a `file://` address anywhere."""
    end, slash = r'(?=[/\\"])', r"(?:/|\\\\)"
    with_slashes = own.replace("\\", "/").rstrip("/")

    own_paths = [_json_pattern(form) + end for form in (own.rstrip("/\\"), with_slashes) if form]
    # Another's counts only in the path of a file, since `/home/decor/rugs` may be a shop's category.
    any_path = rf'(?:/{_HOMES}/|[A-Za-z]:{slash}Users{slash})[^/\\"]+(?=[/\\][^"]*\.\w{{2,5}}")'
    in_path = f'"(?:{"|".join([*own_paths, any_path])})'

    folder = with_slashes.lstrip("/")
    own_addresses = [_json_pattern(form) for form in (folder, quote(folder)) if form]
    any_address = rf'(?:[^/\\"\s]+/){{0,4}}?{_HOMES}/(?:[^/\\"]|\\u[0-9a-f]{{4}})+'
    in_address = rf"\b{_FILE_ADDRESS}/?(?:{'|'.join([*own_addresses, any_address])}){end}"
    return re.compile(in_path), re.compile(in_address)


def _json_pattern(text: str) -> str:
    return re.escape(json.dumps(text)[1:-1])
