# Shared by run, test, lint, sanitize, fuzz/run and package/build.
# Everything here prints to standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
venv=$build/venv

fail() {
  echo "step5: $*" >&2
  exit 3
}

build_packages=(g++ cmake ninja-build pkg-config
  catch2 libcli11-dev libcpp-httplib-dev libeigen3-dev libfmt-dev libkainjow-mustache-dev
  libpcre2-dev libpugixml-dev libutfcpp-dev libxxhash-dev libzip-dev nlohmann-json3-dev)

# Runs an apt-get command. While another program has apt's locks, as on a machine that has just
# booted, it waits, for up to ten minutes.
with_apt() {
  local complaint tries
  for ((tries = 0; tries < 300; ++tries)); do
    complaint=$(LC_ALL=C "$@" 2>&1 >/dev/null) && return
    [[ $complaint == *"Could not get lock"* ]] || break
    ((tries)) || echo "Waiting for another package manager to finish" >&2
    sleep 2
  done
  echo "$complaint" >&2
  return 1
}


# Installs those of the Debian packages that are missing, and what a build needs, so that an
# administrator is asked once. Elsewhere CMake will name what it lacks.
install_packages() {
  command -v dpkg-query >/dev/null || return 0
  local missing=() as_root=() package
  for package in "${build_packages[@]}" "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  local advice="Have this run as root, then try again:
  apt-get update && apt-get install --no-install-recommends ${missing[*]}"
  if ((EUID != 0)); then
    { command -v sudo && { sudo -n true 2>/dev/null || sudo -v; }; } >/dev/null ||
      fail "packages are missing, and you cannot use sudo. $advice"
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  with_apt "${as_root[@]}" apt-get update -qq || true # the lists at hand may do
  with_apt "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" ||
    fail "could not install the missing packages. $advice"
}

install_python_tools() {
  cmp -s "$root/tools/requirements.txt" "$venv/requirements.txt" && return
  install_packages python3 python3-venv
  { python3 -m venv "$venv" && "$venv/bin/pip" install -q -r "$root/tools/requirements.txt"; } >&2 ||
    fail "could not install the Python packages in tools/requirements.txt"
  cp "$root/tools/requirements.txt" "$venv/"
}

# Has the build make step5-llama, if llama.cpp can be had. Its tests are skipped otherwise.
install_llama() {
  local prefix=$build/llama
  configure
  grep -q '^STEP5_LLAMA:PATH=.' "$build/CMakeCache.txt" && return
  if command -v micromamba >/dev/null &&
    micromamba create -q -y -p "$prefix" -c conda-forge 'llama.cpp=9222=cpu*' >&2; then
    cmake -S "$root" -B "$build" -DSTEP5_LLAMA="$prefix" --log-level=NOTICE >&2 ||
      fail "CMake could not use llama.cpp"
  else
    echo "llama.cpp could not be installed with micromamba, so its tests are skipped" >&2
  fi
}

# Arguments go to CMake, the first time.
configure() {
  install_packages
  [[ -f $build/build.ninja || -f $build/Makefile ]] && return
  cmake -S "$root" -B "$build" -G Ninja -DSTEP5_WERROR="${CI:-OFF}" --log-level=NOTICE "$@" >&2 ||
    fail "CMake could not configure the build"
}

# For the scripts that must see the CUDA code, in a folder that tools/run may have set up without.
configure_with_cuda() {
  configure
  grep -q '^STEP5_CUDA:STRING=AUTO' "$build/CMakeCache.txt" || return 0
  cmake -S "$root" -B "$build" -DSTEP5_CUDA=ON --log-level=NOTICE >&2 ||
    fail "CMake could not configure the build"
}


# Moves on to the build folder $1, for clang's sanitizers. The other arguments go to CMake.
configure_sanitized() {
  build=$root/$1
  install_packages clang libclang-rt-dev libomp-dev llvm
  configure -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None -DSTEP5_CUDA=OFF \
    -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only" "${@:2}"
}

compile() {
  configure
  cmake --build "$build" --parallel "$(nproc)" --target "$@" >&2 || fail "the build failed"
}
