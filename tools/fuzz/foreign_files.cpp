// The files of other programs: PyTorch's and llama.cpp's.
#include "golden/import/torch_file.hpp"
#include "ref_cpu/checkpoint/gguf.hpp"
#include "tools/fuzz/target.hpp"

#include <zip.h>

namespace step5::fuzz {
namespace {

constexpr const char* stored_archive = "golden/import/tests/saved-by-torch.pt";

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

/// The pickle is the archive's first entry.
Archive open_archive(const Path& path) {
  Archive archive(zip_open(path.c_str(), 0, nullptr), zip_discard);
  promise(archive != nullptr, "the stored archive opens");
  return archive;
}

void read_every_view(const Path& path) {
  const dumps::TorchFile file(path);
  for (const auto& [name, view] : file.tensors())
    promise(std::ssize(file.read(view)) == view.spec.bytes(), "a view is read whole");
}

/// The stored archive around another pickle, which a changed byte alone would not get past its
/// checksum.
void run_pickle(std::string_view input) {
  static const std::string stored = read_file(in_tree(stored_archive));
  const Path path = put("pickled.pt", stored);
  Archive archive = open_archive(path);
  zip_source_t* source = zip_source_buffer(archive.get(), input.data(), input.size(), 0);
  promise(zip_file_replace(archive.get(), 0, source, 0) == 0 &&
              zip_set_file_compression(archive.get(), 0, ZIP_CM_STORE, 0) == 0 &&
              zip_close(archive.release()) == 0,
          "the archive can be written");
  read_every_view(path);
}

Seeds pickle_seeds() {
  const Archive archive = open_archive(in_tree(stored_archive));
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(
      zip_fopen_index(archive.get(), 0, 0), zip_fclose);
  std::string pickle(std::filesystem::file_size(in_tree(stored_archive)), '\0');
  pickle.resize(zip_fread(entry.get(), pickle.data(), pickle.size()));
  return {pickle};
}

constexpr Target torch_parsers[] = {
    {[](std::string_view input) { read_every_view(put("archive.pt", input)); },
     [] { return Seeds{read_file(in_tree(stored_archive))}; }},
    {run_pickle, pickle_seeds}};

void run_gguf(std::string_view input) {
  const GgufFile file(put("input.gguf", input));
  for (const auto& [name, tensor] : file.tensors()) {
    const TensorSpec spec{.shape = tensor.shape};
    const Index begin = tensor.data - file.mapping().bytes().data();  // ASan cannot see into a map
    const Index bytes = spec.elements() / tensor.type->block * tensor.type->bytes;
    promise(begin >= 0 && begin + bytes <= std::ssize(input), "it is in the file");
    promise(std::ssize(tensor.read(0, spec.rows()).floats()) == spec.elements(),
            "it is read whole");
  }
}

}  // namespace

const Target torch_file{[](std::string_view input) { run_one_of(torch_parsers, input); },
                        [] { return seeds_of_each(torch_parsers); }};
const Target gguf{run_gguf,
                  [] { return Seeds{read_file(in_tree("tools/tests/samples/every-type.gguf"))}; }};

}  // namespace step5::fuzz
