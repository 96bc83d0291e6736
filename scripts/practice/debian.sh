# shellcheck shell=bash disable=SC2154
# Unpacks Debian 13's packages into $software: no root, no system service, nothing system-wide.
# Debian 12 has no HTCondor, so 13's libraries come along and each program is pointed at their
# loader. Jobs still see the host unchanged.

unpack_debian() { # PACKAGE...
    [[ -e $software/.complete ]] && return
    local apt=$software/apt keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror=
    if command -v apt-get >/dev/null && [[ -e $keyring ]]; then
        # shellcheck disable=SC2016
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
            awk '$2 ~ /^(bookworm|trixie)$/ && $3 == "main" && !n++ {print $1}')
    fi
    [[ $mirror ]] || die "$scheduler is not on PATH, and can be fetched only on Debian 12 or 13.
Install your system's packages for it (Debian and Ubuntu call them: $*), then run this again."

    echo "Fetching $* into $software"
    rm -rf "$software"
    mkdir -p "$apt"/{lists/partial,cache/archives/partial,none}
    : >"$apt/status"
    echo "deb [signed-by=$keyring] $mirror trixie main" >"$apt/sources.list"
    local private=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o "Dir::Etc::SourceParts=$apt/none"
        -o "Dir::State::Lists=$apt/lists" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt/cache"
        -o "Dir::State::extended_states=$apt/extended_states" -o Acquire::Retries=3)
    # Its own apt.conf keeps the system's hooks, which need root, out of it.
    echo "Dir::Etc::Parts \"$apt/none\";" >"$apt/apt.conf"
    apt-config dump Acquire::http Acquire::https >>"$apt/apt.conf"
    APT_CONFIG=$apt/apt.conf apt-get "${private[@]}" update
    APT_CONFIG=$apt/apt.conf apt-get "${private[@]}" -y --download-only --no-install-recommends install "$@" patchelf

    local file lib loader
    for file in "$apt"/cache/archives/*.deb; do
        case ${file##*/} in
        lib* | zlib* | patchelf_* | condor_* | slurm* | munge_* | mariadb*) dpkg-deb -x "$file" "$software" ;;
        esac
    done
    lib=$software/usr/lib/$(uname -m)-linux-gnu
    loader=$(echo "$lib"/ld-linux-*.so.?)
    local patch=("$loader" --library-path "$lib" "$software/usr/bin/patchelf" --force-rpath
        --set-rpath "$software/usr/lib:$lib:$lib/slurm-wlm")
    for file in "$software"/usr/{bin,sbin,libexec/condor}/* "$lib"/slurm-wlm/*.so; do
        [[ -f $file && ! -L $file && $file != */patchelf && $file != */ldconfig ]] || continue
        cmp -s -n 4 "$file" <(printf '\177ELF') || continue
        if [[ $file == *.so ]]; then "${patch[@]}" "$file"; else "${patch[@]}" --set-interpreter "$loader" "$file"; fi
    done
    rm -rf "$apt"
    touch "$software/.complete"
}
