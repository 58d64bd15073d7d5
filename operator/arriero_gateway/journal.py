"""Records, from a replica's event stream, what another replica needs to resume it.

The replica follows each update's events with a `:said` comment that lists their token ids. Events
are forwarded only once that comment has arrived, so the journal matches what the client has,
wherever the connection breaks. The events' JSON is never parsed.
"""

import re

HEADER = "Arriero-Resume"
VERSION = "1"
FIELD = "arriero_resume"
KEEP_ALIVE = b":\n\n"

# A completion ends in [DONE], even after an error. The other APIs have named events.
_LAST_EVENT = re.compile(
    rb"data: \[DONE\]$|event: (error|message_stop|response\.(completed|incomplete|failed))\n"
)
_ERROR_EVENTS = (b'data: {"error"', b"event: error\n", b"event: response.failed\n")
_MAX_CHOICES = 256


class Journal:
    def __init__(self) -> None:
        self.done = False
        self.failed = False
        """Whether the stream has had the replica's own error event."""
        self.handed_over = False
        """Whether the replica has reported that it cannot finish, and that another may."""
        self.delivered = False
        """Whether the client has received any of the answer."""
        self._resumable = False
        self._ticket: bytes | None = None
        self._tokens: dict[bytes, bytearray] = {}  # Comma-separated token ids, by choice index.
        self._kept_bytes = 0
        self._events = bytearray()  # Complete events that wait for their `:said` comment.
        self._partial = bytearray()

    @property
    def size(self) -> int:
        return self._kept_bytes + len(self._events) + len(self._partial)

    @property
    def can_retry(self) -> bool:
        return self._ticket is not None or not self.delivered

    def begin(self, resumable: bool) -> None:
        """Starts a connection, dropping what the previous one had not forwarded to the client."""
        self._resumable, self.handed_over, self.failed = resumable, False, False
        if not resumable:
            self.drop_resume_state()
        self._events.clear()
        self._partial.clear()

    def drop_resume_state(self) -> None:
        """Frees the memory, after which the stream cannot be resumed."""
        self._ticket, self._tokens, self._kept_bytes = None, {}, 0

    def discard_ticket(self) -> bool:
        """Makes the next attempt a new request, if nothing was delivered. True if it did so."""
        if changed := self._ticket is not None and not self.delivered:
            self.drop_resume_state()
        return changed

    def feed(self, data: bytes) -> bytes:
        """Takes bytes from the replica, and returns those that can be forwarded to the client."""
        self._partial += data
        if b"\n" not in data:
            return b""
        *events, rest = bytes(self._partial).replace(b"\r\n", b"\n").split(b"\n\n")
        self._partial[:] = rest
        ready = bytearray()
        for event in events:
            if self.done or self.handed_over:
                break
            ready += self._handle_event(event)
        return bytes(ready)

    def request(self, body: bytes) -> bytes:
        """Adds the resume field, if there is a ticket, to `body`: a non-empty JSON object."""
        if self._ticket is None:
            return body
        tokens = b",".join(
            b'"%b":[%b]' % (index, bytes(ids)) for index, ids in self._tokens.items()
        )
        field = b'{"version":%b,"ticket":%b,"said":{%b}}' % (VERSION.encode(), self._ticket, tokens)
        return b'{"%b":%b,%b' % (FIELD.encode(), field, body.partition(b"{")[2])

    def _handle_event(self, event: bytes) -> bytes:
        name, _, value = event.partition(b" ")
        if name == b":":
            return KEEP_ALIVE
        if self._resumable and name == b":ticket":
            self._ticket = value
            self._kept_bytes += len(value)
            return b""
        if self._resumable and name == b":handover":
            self.handed_over = True
            return b""
        if self._resumable and name == b":said":
            self._record_tokens(value)
        else:
            self._events += event + b"\n\n"
            self.failed |= event.startswith(_ERROR_EVENTS)
            self.done = bool(_LAST_EVENT.match(event))
            if self._resumable and not self.done:
                return b""
        ready = bytes(self._events)
        self.delivered |= bool(ready)
        self._events.clear()
        return ready

    def _record_tokens(self, progress: bytes) -> None:
        if len(self._tokens) > _MAX_CHOICES:
            self.drop_resume_state()
        if self._ticket is not None:
            index, _, ids = progress.partition(b" ")
            tokens = self._tokens.setdefault(index, bytearray())
            tokens += b"," + ids if tokens and ids else ids
            self._kept_bytes += len(progress)
