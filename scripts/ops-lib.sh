# Shared by the ops-* scripts.
set -eu
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tieout
mkdir -p "$cache"
sudo=
[ "$(id -u)" = 0 ] || sudo="sudo -n"

# Sets $work to a folder beside the cache, so that a result moves in whole or not at all.
make_work() {
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
    trap 'exit 1' INT TERM
}

# From 1.21 on, Go fetches the newer toolchain that a module asks for.
has_go() {
    go version 2>/dev/null | grep -Eq ' go1\.(2[1-9]|[3-9][0-9])'
}

need_go() {
    PATH=$PATH:/usr/local/go/bin
    has_go && return
    PATH=$cache/go/bin:$PATH
    has_go && return
    if command -v micromamba >/dev/null && micromamba create -q -y -p "$cache/go" -c conda-forge go-nocgo; then
        return
    fi
    "$(dirname "$0")/need" false golang-go ca-certificates
    has_go && return
    echo "Go 1.21 or later is needed, and this system's is older. Install it, or micromamba, and try again." >&2
    exit 1
}

# Usage: go_build PACKAGE VERSION FILE
go_build() {
    need_go
    echo "Building $1 $2 into $3. It takes some minutes, once." >&2
    make_work
    (
        cd "$work"
        export GOTOOLCHAIN=auto
        go mod init build
        go get "$1@$2"
        go build -o program "$1"
    )
    mkdir -p "$(dirname "$3")"
    mv "$work/program" "$3"
}
