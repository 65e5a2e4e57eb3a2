#include "ref_cpu/base/whole_input.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5 {
namespace {

/// The machine's, or less under the process's own limit.
Index usable_memory() {
  struct sysinfo machine {};
  std::uint64_t bytes = INT64_MAX;
  if (::sysinfo(&machine) == 0) bytes = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (rlimit own{}; ::getrlimit(RLIMIT_AS, &own) == 0) bytes = std::min(bytes, own.rlim_cur);
  return static_cast<Index>(bytes);
}

class LengthLimit {
 public:
  LengthLimit(const struct stat& status, Content content) {
    if (content == Content::document || S_ISCHR(status.st_mode)) return;
    // A pipe does not tell its length, and a buffer that doubles needs three times its contents.
    const bool is_file = S_ISREG(status.st_mode);
    const Index share = usable_memory() / (is_file ? 1 : 3);
    if (share <= bytes_) return;
    bytes_ = share;
    reason_ = is_file ? ", the size of the memory" : " from a pipe, a third of the memory";
  }

  void require(Index bytes, const Path& name) const {
    if (bytes <= bytes_) return;
    throw InputError("{}: is too long, expected at most {} bytes{}", name.string(), bytes_,
                     reason_);
  }

 private:
  Index bytes_ = limits::file_bytes;
  std::string_view reason_;
};

std::string read_to_end(int input, const Path& name, Content content) {
  struct stat status {};
  if (::fstat(input, &status) != 0) fail_on_path(name, "read", errno);
  const LengthLimit limit(status, content);
  std::string text;
  if (S_ISREG(status.st_mode)) {
    const Index left = std::max<Index>(status.st_size - ::lseek(input, 0, SEEK_CUR), 0);
    limit.require(left, name);
    text.reserve(left);
  }
  std::array<char, 1 << 16> buffer;
  while (const Index count = ::read(input, buffer.data(), buffer.size())) {
    if (count < 0) fail_on_path(name, "read", errno);
    const std::size_t size = text.size() + count;
    limit.require(static_cast<Index>(size), name);
    if (size > text.capacity()) text.reserve(std::bit_ceil(size));
    text.append(buffer.data(), count);
  }
  return text;
}

}  // namespace

std::string read_whole(const Path& path, Content content) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) fail_on_path(path, "open", errno);
  return read_to_end(file.get(), path, content);
}

std::string read_standard_input(Content content) {
  return read_to_end(STDIN_FILENO, "standard input", content);
}

}  // namespace step5
