"""llama-server's flags that `make bench ARGS=--search` tries, and the best that it has found."""

_DRAFTS = "--spec-type ngram-simple"
_EAGER_DRAFTS = f"{_DRAFTS} --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"

CANDIDATES = {
    "single": ["-np 1", "-np 1 -fa off", "-np 1 -bs", f"-np 1 {_DRAFTS}"],
    "distinct": [
        "-np 8",
        "-np 8 -kvu",
        "-np 8 -fa off",
        "-np 8 -kvu -ub 128",
        f"-np 8 {_EAGER_DRAFTS}",
    ],
    "shared-prefix": [
        "-np 1",
        "-np 1 -fa off",
        "-np 2",
        "-np 4",
        "-np 8",
        "-np 8 -kvu",
        f"-np 1 {_EAGER_DRAFTS}",
    ],
    "conversations": [
        "-np 16",
        "-np 16 -kvu --no-cache-idle-slots",
        "-np 16 -fa off",
        "-np 8",
        f"-np 16 {_EAGER_DRAFTS}",
    ],
    "rewrite": [
        f"-np 1 {_DRAFTS}",
        f"-np 1 {_EAGER_DRAFTS}",
        f"-np 1 {_DRAFTS} --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15",
        f"-np 1 -fa off {_EAGER_DRAFTS}",
        "-np 1 --spec-default",
    ],
}
BEST = {
    "single": "-np 1",
    "distinct": "-np 8",
    "shared-prefix": "-np 1",
    "conversations": "-np 16",
    "rewrite": f"-np 1 {_EAGER_DRAFTS}",
}
