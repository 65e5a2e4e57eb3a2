// What libFuzzer calls. The build names the target as STEP5_TARGET.
#include <cstdlib>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "tools/fuzz/mutator.hpp"
#include "tools/fuzz/target.hpp"

using namespace step5;

extern "C" {

std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t room);

/// Writes the seeds into the folder STEP5_SEEDS, if that is set.
int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  set_thread_count(1);
  const char* folder = std::getenv("STEP5_SEEDS");
  if (folder == nullptr) return 0;
  int count = 0;
  for (const std::string& seed : fuzz::STEP5_TARGET.seeds()) {
    write_file(Path(folder) / fmt::format("seed-{}", count++), seed);
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    fuzz::STEP5_TARGET.run({data, size});
  } catch (const InputError&) {  // a refusal is a right answer
  }
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t room, unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, room);
  return fuzz::mutate({data, size}, random).copy(data, room);
}

}  // extern "C"
