// An engine's own files: finds the tensors that a source names, and reads them.
#pragma once

#include <memory>
#include <set>

#include "golden/import/map.hpp"
#include "golden/import/torch_file.hpp"

namespace step5::dumps {

/// A file, or a tensor in one.
struct Item {
  Path file;
  std::string tensor;

  std::string describe() const;
};

/// Row-major values.
struct Array {
  TensorSpec spec;
  std::vector<std::byte> bytes;
};

/// One pass: an item for each rank.
using Ranks = std::vector<Item>;
/// Passes by their number, which is 0 without {step}.
using Steps = std::map<Index, Ranks>;

class Dump {
 public:
  /// A folder, or one file.
  explicit Dump(const Path& path);

  const Path& path() const { return path_; }

  /// By layer, which is 0 without {layer}. An InputError if a pass lacks a rank, or two items have
  /// the same numbers.
  std::map<Index, Steps> find(const Source& source);
  /// The file or tensor whose name is most like the source's, for a message.
  std::string nearest(const Source& source);

  /// With the source's type, shape and order of axes.
  Array read(const Source& source, const Item& item);
  /// A list of ids. It may also be in any file that `record --tokens` reads.
  std::vector<Index> read_ids(const Source& source, const Item& item);

  /// The files, and the tensors in files, that were never read.
  std::vector<std::string> unused(const std::vector<Path>& except);
  /// An InputError if the file has been read from.
  void require_unused(const Path& file) const;

 private:
  std::vector<std::pair<Item, Numbers>> matches(const Source& source);
  /// Those in a file of safetensors, or of torch.save.
  std::vector<std::string> tensors_in(const Path& file);
  Array read_tensor(const Path& file, const std::string& tensor);

  Path path_;
  std::map<std::string, Path> files_;  ///< by their names within the dump
  std::map<Path, std::unique_ptr<SafetensorsFile>> opened_;
  std::map<Path, TorchFile> torch_files_;
  std::map<Path, std::set<std::string>> used_;
};

/// Ids as 64-bit integers. Floats will do if they are whole, since some engines dump nothing else.
std::vector<Index> ids_of(const Array& array, const Item& item);

}  // namespace step5::dumps
