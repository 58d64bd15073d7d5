"""llama-server's flags that `make bench ARGS=--search` tries, and the best that it has found."""

_DRAFTS = "--spec-type ngram-simple"
_EAGER_DRAFTS = f"{_DRAFTS} --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
# Without -c, each slot would get the model's whole context, too much memory for the 1.7B model.
_EIGHT, _SIXTEEN = "-np 8 -c 8192", "-np 16 -c 8192"

CANDIDATES = {
    "single": ["-np 1", "-np 1 -fa off", "-np 1 -bs", f"-np 1 {_DRAFTS}"],
    "distinct": [
        _EIGHT,
        f"{_EIGHT} -kvu",
        f"{_EIGHT} -fa off",
        f"{_EIGHT} -kvu -ub 128",
        f"{_EIGHT} {_EAGER_DRAFTS}",
    ],
    "shared-prefix": [
        "-np 1",
        "-np 1 -fa off",
        "-np 2",
        f"{_EIGHT} -kvu",
        f"-np 1 {_EAGER_DRAFTS}",
    ],
    "conversations": [
        _SIXTEEN,
        f"{_SIXTEEN} -kvu --no-cache-idle-slots",
        f"{_SIXTEEN} -fa off",
        _EIGHT,
        f"{_SIXTEEN} {_EAGER_DRAFTS}",
    ],
    "rewrite": [
        f"-np 1 {_DRAFTS}",
        f"-np 1 {_EAGER_DRAFTS}",
        f"-np 1 {_DRAFTS} --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15",
        f"-np 1 -fa off {_EAGER_DRAFTS}",
        "-np 1 --spec-default",
    ],
    "long-prompt": [
        "-np 1 -fa on",
        "-np 1 -fa off",
        "-np 1 -fa on -ub 2048",
        "-np 1 -fa on -ub 256",
        "-np 1 -fa off -ub 128",
    ],
}
BEST = {
    "single": "-np 1 -bs",
    "distinct": f"{_EIGHT} -kvu -ub 128",
    "shared-prefix": f"-np 1 {_EAGER_DRAFTS}",
    "conversations": _SIXTEEN,
    "rewrite": f"-np 1 {_DRAFTS}",
    "long-prompt": "-np 1 -fa on -ub 256",
}
