#include <catch2/catch.hpp>

#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5 {

TEST_CASE("read_file takes a file that is too long for a document") {
  const ScratchFolder folder;
  const Path path = folder.path() / "long";
  write_file(path, "start");
  std::filesystem::resize_file(path, limits::file_bytes + 1);
  CHECK(std::ssize(read_file(path)) == limits::file_bytes + 1);
  CHECK_THROWS_WITH(read_document(path), Catch::Contains("at most 268435456 bytes"));
}

}  // namespace step5
