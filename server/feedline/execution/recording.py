"""Records the side inputs that user code reads.

Files are seen by an audit hook, and environment variables by a subclass of `os.environ`. A function
may keep what it has read, so a block depends on the inputs of earlier blocks too. The process
therefore retains them by call site, up to a limit. A site that exceeds the limit reads data, one
file per row, and its further files count only for the block that opened them.
"""

import glob
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import feedline
from feedline.execution.side_inputs import Kind, SideInput, get_signature, hash_contents
from feedline.protocol.code import modules
from feedline.protocol.code.graph import CodeGraph, CodeLocation

# For each call site: how many inputs are retained, and how many of those are hashed.
_MAX_RETAINED_INPUTS, _MAX_HASHED_INPUTS = 256, 32
_MAX_SITES, _MAX_OUTPUTS = 1024, 4096
_SYSTEM_DIRECTORIES = (
    "/proc/",
    "/sys/",
    "/dev/",
    *modules.LIBRARY_DIRECTORIES,
    *(os.path.join(path, "") for path in feedline.__path__),
)
# They call user functions, which may be a library's: `map(np.load)`.
_CALLING_MODULES = ("feedline.operators.row_functions", "feedline.sources.python")
_ENVIRONMENT_MODULES = ("os", "collections.abc", "_collections_abc")
_PATH_EVENTS: dict[str, Kind] = {"open": "file", "sqlite3.connect": "file", "glob.glob": "listing"}
_LISTING_EVENTS = ("os.listdir", "os.scandir", "pathlib.Path.glob")
_OUTPUT_EVENTS = {"tempfile.mkstemp": 0, "tempfile.mkdtemp": 0, "os.rename": 1}
_EVENTS = {
    *_PATH_EVENTS,
    *_LISTING_EVENTS,
    *_OUTPUT_EVENTS,
    "exec",
    "subprocess.Popen",
    "os.system",
}
_MAX_COMMAND_WORDS = 64

# The user frames that led to a read, innermost first, each with its instruction's offset.
_Site = tuple[tuple[CodeLocation, int], ...]
_Key = tuple[Kind, str]


class RecordingScope(NamedTuple):
    """The user code whose reads are recorded."""

    locations: frozenset[CodeLocation]
    # Inputs that the bytecode names. They count even if read late, or by a compiled library.
    declared_inputs: tuple[tuple[CodeLocation, Kind, str], ...]

    @classmethod
    def from_graph(cls, graph: CodeGraph) -> RecordingScope:
        """Returns the scope of the code in `graph`."""
        inputs: list[tuple[CodeLocation, Kind, str]] = [
            (location, "file", path) for location, path in graph.files
        ]
        inputs += [
            (location, "environment variable", name)
            for location, name in graph.environment_variables
        ]
        return cls(frozenset(graph.locations), tuple(sorted(inputs)))


@dataclass
class _SiteHistory:
    inputs: dict[_Key, SideInput] = field(default_factory=dict)
    owners: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Recording:
    """What was read within one `record_inputs`."""

    scope: RecordingScope
    owner: str
    # An empty site is a read that a library made for its own purposes.
    reads: dict[_Site, dict[_Key, SideInput]] = field(default_factory=dict)
    inherited: list[SideInput] = field(default_factory=list)
    has_read_own_output: bool = False
    thread: int = field(default_factory=threading.get_ident)
    # The signature of each word of the latest subprocess's command, as a path, before it ran.
    command_paths: dict[str, str | None] = field(default_factory=dict)

    def list_first_inputs(self) -> list[SideInput]:
        """Returns the first inputs of each site, hashed. They do not depend on earlier blocks."""
        sites = [list(inputs.values()) for site, inputs in self.reads.items() if site]
        return [
            side_input._replace(
                digest=side_input.digest or hash_contents(side_input.kind, side_input.name)
            )
            for inputs in sites
            for side_input in inputs[:_MAX_HASHED_INPUTS]
        ]

    def list_all_inputs(self) -> list[SideInput]:
        """Returns all inputs that the rows computed within the recording may depend on."""
        retained = [history.inputs for history in _list_histories(self.scope)]
        groups = [*retained, *list(self.reads.values())]
        return list(
            dict.fromkeys(side_input for inputs in groups for side_input in list(inputs.values()))
        )

    def list_shared_inputs(self) -> list[SideInput]:
        """Returns the hashed inputs that all blocks must agree on, which excludes data files."""
        groups = [history.inputs for history in _list_histories(self.scope)]
        groups += [
            inputs for site, inputs in self.reads.items() if site and not _is_data_site(site)
        ]
        bounded = [inputs for inputs in groups if len(inputs) < _MAX_RETAINED_INPUTS]
        hashed = [
            side_input
            for inputs in bounded
            for side_input in list(inputs.values())
            if side_input.digest
        ]
        return list(dict.fromkeys([*hashed, *self.inherited]))


_recordings: list[Recording] = []
_histories: dict[_Site, _SiteHistory] = {}
# The latest files and directories that user code has written, and whether each is temporary.
_outputs: dict[str, bool] = {}
_thread_state = threading.local()


@contextmanager
def record_inputs(scope: RecordingScope, owner: str = "") -> Iterator[Recording]:
    """Records the reads of user code in this thread, and those of `scope` in other threads.

    Args:
        scope: The code of the job or of the cache.
        owner: The job's key, or empty for a cache.

    Yields:
        The recording, which is complete once the context has exited.
    """
    _install_hooks()
    recording = Recording(scope, owner)
    for location, kind, name in scope.declared_inputs:
        if kind != "file" or os.path.isfile(name):
            _add_input([recording], ((location, 0),), kind, name, {"__file__": location[0]})
    _recordings.append(recording)
    try:
        yield recording
    finally:
        _recordings.remove(recording)


def add_current_inputs(inputs: list[SideInput]) -> None:
    """Adds `inputs` of rows computed earlier, as for a cache entry, to this thread's recordings."""
    for recording in _recordings:
        if recording.thread == threading.get_ident():
            recording.inherited += inputs


def has_other_owners(scope: RecordingScope, owner: str) -> bool:
    """Returns whether the code of `scope` has read an input for an owner other than `owner`."""
    return any(history.owners - {owner} for history in _list_histories(scope))


def list_retained_inputs(scope: RecordingScope, excluded_owner: str) -> list[SideInput]:
    """Returns what the code of `scope` may retain from owners other than `excluded_owner`."""
    return [
        side_input
        for history in _list_histories(scope)
        if history.owners - {excluded_owner}
        for side_input in history.inputs.values()
    ]


def _list_histories(scope: RecordingScope) -> list[_SiteHistory]:
    return [
        history
        for site, history in list(_histories.items())
        if any(location in scope.locations for location, _ in site)
    ]


def _is_data_site(site: _Site) -> bool:
    return site not in _histories or len(_histories[site].inputs) >= _MAX_RETAINED_INPUTS


@cache
def _install_hooks() -> None:
    sys.addaudithook(_handle_audit_event)
    os.environ.__class__ = _RecordedEnvironment


class _RecordedEnvironment(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        if _recordings and isinstance(name, str):
            frame = _skip_environment_frames(sys._getframe(1))
            # A copy of all variables, as for a subprocess, would make every machine differ.
            if getattr(_thread_state, "iteration", None) != (frame.f_code, frame.f_lasti):
                _record_read(frame, "environment variable", name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        if _recordings:
            frame = _skip_environment_frames(sys._getframe(1))
            _thread_state.iteration = frame.f_code, frame.f_lasti
        return super().__iter__()


def _skip_environment_frames(frame: FrameType) -> FrameType:
    while frame.f_back and (
        frame.f_globals.get("__name__") in _ENVIRONMENT_MODULES
        or frame.f_code.co_qualname.startswith("expandvars")
    ):
        frame = frame.f_back
    return frame


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings or event not in _EVENTS or (frame := sys._getframe().f_back) is None:
        return
    subject = arguments[_OUTPUT_EVENTS.get(event, 0)]
    if event in ("subprocess.Popen", "os.system"):
        words = re.findall(r"[^\s'\",=<>()\[\]]+", repr(arguments[:2]))[:_MAX_COMMAND_WORDS]
        signatures = {os.path.abspath(word): get_signature("file", word) for word in words}
        for recording in _recordings:
            recording.command_paths = signatures
    elif event == "exec":
        if isinstance(subject, CodeType) and os.path.isfile(subject.co_filename):
            _record_read(frame, "module", subject.co_filename)
    elif isinstance(subject, str | bytes | os.PathLike):
        path = os.fsdecode(subject)
        if event in _OUTPUT_EVENTS or (event == "open" and _is_write(arguments[2])):
            if (caller := _find_caller(frame, "module")) and _select_recordings(
                _get_site(caller[0])
            ):
                _add_output(os.path.abspath(path), event.startswith("tempfile."))
        elif event in _LISTING_EVENTS:
            if frame.f_globals.get("__name__") not in ("glob", "shutil"):
                pattern = str(arguments[1]) if event == "pathlib.Path.glob" else "*"
                _record_read(frame, "listing", os.path.join(glob.escape(path), pattern))
        else:
            _record_read(frame, _PATH_EVENTS[event], path)


def _is_write(flags: int) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


def _find_caller(frame: FrameType | None, kind: Kind) -> tuple[list[FrameType], Any] | None:
    """Returns the user frames on the stack, and the library frame that the innermost called.

    Returns None if the read is Feedline's own, or is part of importing a module.
    """
    user_frames: list[FrameType] = []
    library_frame = None
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if name.startswith("feedline."):
            if not user_frames and name in _CALLING_MODULES:
                user_frames.append(frame)
            break
        if _is_user_module(name) or any(
            _get_location(frame) in recording.scope.locations for recording in _recordings
        ):
            user_frames.append(frame)
        elif not user_frames:
            if kind != "module" and name.startswith(("importlib._", "linecache")):
                return None
            library_frame = frame
        frame = frame.f_back
    return (user_frames, library_frame) if user_frames else None


_is_user_module = cache(modules.is_user_module)


def _get_location(frame: FrameType) -> CodeLocation:
    code = frame.f_code
    return code.co_filename, code.co_firstlineno


def _get_site(user_frames: list[FrameType]) -> _Site:
    return tuple([(_get_location(frame), frame.f_lasti) for frame in user_frames])


def _select_recordings(site: _Site) -> list[Recording]:
    thread = threading.get_ident()
    return [
        recording
        for recording in _recordings
        if recording.thread == thread
        or any(location in recording.scope.locations for location, _ in site)
    ]


def _record_read(frame: FrameType, kind: Kind, name: str) -> None:
    if (caller := _find_caller(frame, kind)) is None:
        return
    user_frames, library_frame = caller
    recordings = _select_recordings(site := _get_site(user_frames))
    if _is_data_site(site):  # Only a cache, which has no owner, needs every data file.
        recordings = [
            recording
            for recording in recordings
            if not recording.owner or len(recording.reads.get(site, ())) < _MAX_HASHED_INPUTS
        ]
    if recordings and library_frame is not None and kind != "module":
        if kind == "environment variable":
            return
        if not _was_passed(name, library_frame):
            if kind == "listing" or f"{os.sep}." in name or name.startswith(("/etc/", "/usr/")):
                return
            site, recordings = (), [recording for recording in recordings if not recording.owner]
    if recordings:
        _add_input(recordings, site, kind, name, user_frames[0].f_globals)


def _was_passed(path: str, frame: FrameType) -> bool:
    """Returns whether the call of `frame` has `path`, or a directory above it, as an argument.

    Other files are the library's own, such as credentials, and differ between machines.
    """
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 2]
    values = [variables.get(name) for name in names]
    for value in values[:]:
        if type(value) in (tuple, list, dict):
            values += list(value.values() if isinstance(value, dict) else value or ())[:16]
    path = os.path.join(os.path.abspath(path), "")
    return any(
        path.startswith(os.path.join(os.path.abspath(value), ""))
        for value in values
        if isinstance(value, str | os.PathLike) and os.fspath(value) not in ("", os.sep)
    )


def _add_input(
    recordings: list[Recording], site: _Site, kind: Kind, name: str, namespace: Any
) -> None:
    key = (kind, name)
    if all(key in recording.reads.get(site, ()) for recording in recordings):
        return
    if kind != "environment variable":
        path = os.path.abspath(name)
        if path.startswith(_SYSTEM_DIRECTORIES) and not path.startswith("/dev/shm/"):
            return
        if (output := _find_output(path, recordings[0])) is not None:
            if not _outputs.get(output):
                _record_own_output_read(recordings, site)
            return
    if (signature := get_signature(kind, name)) is None:
        return
    if site and len(_histories) < _MAX_SITES:
        _histories.setdefault(site, _SiteHistory())
    history = _histories.get(site)
    previous = history and history.inputs.get(key)
    if previous and previous.signature == signature:
        side_input = previous
    else:
        is_hashed = (
            previous.digest if previous else history and len(history.inputs) < _MAX_HASHED_INPUTS
        )
        digest = hash_contents(kind, name) if is_hashed else ""
        side_input = SideInput(kind, name, _make_label(kind, name, namespace), signature, digest)
    if history and (previous or len(history.inputs) < _MAX_RETAINED_INPUTS):
        history.inputs[key] = side_input
        history.owners.update(recording.owner for recording in recordings if recording.owner)
    for recording in recordings:
        recording.reads.setdefault(site, {}).setdefault(key, side_input)


def _make_label(kind: Kind, name: str, namespace: Any) -> str:
    root = namespace and modules.get_import_root(namespace)
    if kind != "environment variable" and root and name.startswith(root + os.sep):
        return f"{kind} {name.removeprefix(root + os.sep)!r} next to the code"
    return f"{kind} {name!r}"


def _record_own_output_read(recordings: list[Recording], site: _Site) -> None:
    for recording in recordings:
        recording.has_read_own_output = True
        if site and recording.owner and (site in _histories or len(_histories) < _MAX_SITES):
            _histories.setdefault(site, _SiteHistory()).owners.add(recording.owner)


def _add_output(path: str, is_temporary: bool = False) -> None:
    """A file that user code writes holds its own results, even if it was read or tried before."""
    if path not in _outputs and not is_temporary:
        groups = [item for recording in _recordings for item in list(recording.reads.items())]
        groups += [(site, history.inputs) for site, history in list(_histories.items())]
        names = (path, os.path.relpath(path))
        for site, inputs in groups:
            if [name for name in names if inputs.pop(("file", name), None)]:
                _record_own_output_read(_recordings, site)
    _outputs[path] = _outputs.pop(path, False) or is_temporary
    if len(_outputs) > _MAX_OUTPUTS:
        _outputs.pop(next(iter(_outputs)), None)


def _find_output(path: str, recording: Recording) -> str | None:
    """Returns the outermost entry of `_outputs` that is `path`, or a directory above it."""
    if path in recording.command_paths:
        if recording.command_paths[path] != get_signature("file", path):  # The command wrote it.
            _add_output(path)
    outermost = None
    while _outputs and path:
        outermost = path if path in _outputs else outermost
        path = path.rpartition(os.sep)[0]
    return outermost
