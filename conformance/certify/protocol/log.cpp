#include "conformance/certify/protocol/log.hpp"

#include <algorithm>

#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

constexpr Index log_start_bytes = 8 << 20;
constexpr Index log_end_bytes = 64 << 10;
constexpr Index tail_bytes = 3000;
constexpr Index tail_lines = 20;

std::string_view last_bytes(std::string_view text, Index count) {
  return text.substr(std::max<Index>(std::ssize(text) - count, 0));
}

}  // namespace

Log::Log(const Path& path) : file_(path, std::ios::binary) {
  if (!file_) throw EnvironmentError("{}: cannot write the log", path.string());
}

Log::~Log() {
  const Index unwritten = std::max<Index>(bytes_ - log_start_bytes, 0);
  if (unwritten > log_end_bytes) {
    file_ << "\n[" << unwritten - log_end_bytes << " bytes are left out]\n";
  }
  file_ << last_bytes(end_, unwritten);
}

void Log::add(std::string_view text) {
  if (text.empty()) return;
  file_ << text.substr(0, std::max<Index>(log_start_bytes - bytes_, 0)) << std::flush;
  bytes_ += std::ssize(text);
  end_ = last_bytes(end_.append(text), log_end_bytes);
}

std::string Log::tail() const {
  std::string_view text = last_bytes(end_, tail_bytes);
  while (std::ranges::count(text, '\n') > tail_lines) text.remove_prefix(text.find('\n') + 1);
  return std::string(text);
}

}  // namespace step5::certify
