"""Follows a replica's event stream, and keeps what another replica needs to go on with it.

An update's events are passed on only with the comment that names their tokens. So what the client
has and what the journal says are the same, wherever a connection is cut. No event is parsed.
"""

HEADER = "Arriero-Resume"
VERSION = "1"
FIELD = "arriero_resume"
KEEP_ALIVE = b":\n\n"

_DONE = b"data: [DONE]"
_MAX_CHOICES = 256


class Journal:
    def __init__(self) -> None:
        self.done = False
        self.handed_over = False
        """The replica has said that it cannot finish."""
        self.delivered = False
        self._resumable = False
        self._ticket: bytes | None = None
        self._said: dict[bytes, bytearray] = {}  # By choice: its token ids, with commas.
        self._kept_bytes = 0
        self._events = bytearray()  # Whole ones, which wait for their comment.
        self._partial = bytearray()

    @property
    def size(self) -> int:
        return self._kept_bytes + len(self._events) + len(self._partial)

    @property
    def can_go_on(self) -> bool:
        return self._ticket is not None or not self.delivered

    def begin(self, resumable: bool) -> None:
        """For each connection. What the last one left unfinished never reached the client."""
        self._resumable, self.handed_over = resumable, False
        if not resumable:
            self.forget()
        self._events.clear()
        self._partial.clear()

    def forget(self) -> None:
        """Frees the memory, after which the stream can no longer move."""
        self._ticket, self._said, self._kept_bytes = None, {}, 0

    def start_afresh(self) -> bool:
        """Returns whether that changes the request. Only while the client has nothing."""
        if may := self._ticket is not None and not self.delivered:
            self.forget()
        return may

    def feed(self, data: bytes) -> bytes:
        """Returns what is now due to the client."""
        self._partial += data
        if b"\n" not in data:
            return b""
        *events, rest = bytes(self._partial).replace(b"\r\n", b"\n").split(b"\n\n")
        self._partial[:] = rest
        due = bytearray()
        for event in events:
            if self.done or self.handed_over:
                break
            due += self._read(event)
        return bytes(due)

    def request(self, body: bytes) -> bytes:
        """What to send to the next replica. `body` is a JSON object that is not empty."""
        if self._ticket is None:
            return body
        said = b",".join(b'"%b":[%b]' % (index, bytes(ids)) for index, ids in self._said.items())
        field = b'{"version":%b,"ticket":%b,"said":{%b}}' % (VERSION.encode(), self._ticket, said)
        return b'{"%b":%b,%b' % (FIELD.encode(), field, body.partition(b"{")[2])

    def _read(self, event: bytes) -> bytes:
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
            self._note(value)
        else:
            self._events += event + b"\n\n"
            self.done = event == _DONE
            if self._resumable and not self.done:
                return b""
        due = bytes(self._events)
        self.delivered |= bool(due)
        self._events.clear()
        return due

    def _note(self, progress: bytes) -> None:
        if len(self._said) > _MAX_CHOICES:
            self.forget()
        if self._ticket is not None:
            index, _, ids = progress.partition(b" ")
            said = self._said.setdefault(index, bytearray())
            said += b"," + ids if said and ids else ids
            self._kept_bytes += len(progress)
