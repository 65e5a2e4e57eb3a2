#include "ref_cpu/base/mistaken_file.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

struct FileSignature {
  std::string_view start;
  std::string_view kind;
  std::string_view advice;
};

constexpr std::string_view download_raw = "; download the raw file";
constexpr std::string_view save_as_utf8 = "; save it as UTF-8";
constexpr std::string_view unpack = "; unpack it first";

constexpr FileSignature file_signatures[] = {
    {"version https://git-lfs", "a Git LFS pointer", "; run `git lfs pull`"},
    {"<!DOCTYPE", "a web page", download_raw},
    {"<!doctype", "a web page", download_raw},
    {"<html", "a web page", download_raw},
    {"\xFF\xFE", "UTF-16 text", save_as_utf8},
    {"\xFE\xFF", "UTF-16 text", save_as_utf8},
    {"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write", ""},
    {"\x1F\x8B\x08", "compressed with gzip", unpack},
    {"\x28\xB5\x2F\xFD", "compressed with zstd", unpack},
    {"\x80\x04\x95", "a Python pickle", ""},
    {"\x80\x05\x95", "a Python pickle", ""},
    {"\x93NUMPY", "a .npy array", ""},
    {"GGUF", "a GGUF file", ""},
};

}  // namespace

void refuse_mistaken_file(std::string_view content, std::string_view origin,
                          std::string_view expected) {
  for (const auto& [start, kind, advice] : file_signatures) {
    if (!content.starts_with(start)) continue;
    throw InputError("{}: is {}, expected {}{}", origin, kind, expected, advice);
  }
}

}  // namespace step5
