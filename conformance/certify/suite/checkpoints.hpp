// The checkpoints that a port is given, written when they are first needed.
#pragma once

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/scratch.hpp"

namespace step5::certify {

struct FixtureRecord {
  std::string name;  ///< such as "mini-bf16"
  std::string experts;
  std::map<std::string, std::string> hashes;  ///< XXH3-64 of each file
};

struct Checkpoint {
  FixtureRecord record;
  Path folder;
  Model model;
};

/// Whether it is `mini` with harsh weights: at its own widths, or at some that fill no block.
inline bool is_harsh(const std::string& fixture) {
  return fixture == "harsh" || fixture == "ragged";
}

class Checkpoints {
 public:
  /// With an empty `folder` they are temporary.
  Checkpoints(const Path& folder, Seed seed);

  /// `fixture` is one with FP8 experts, `harsh`, `ragged` or `lean-mtp`; and `experts` the format
  /// that they are to have.
  const Checkpoint& get(const std::string& fixture, const std::string& experts);
  const Checkpoint& probe(const std::string& part, bool real_widths);
  std::vector<FixtureRecord> records() const;

 private:
  Path folder_of(const std::string& name) const;
  const Checkpoint& add(const std::string& name, const std::string& experts);

  std::optional<ScratchFolder> scratch_;
  Path folder_;
  Seed seed_;
  std::map<std::string, Checkpoint> written_;
};

/// What `xxhsum -H3` gives for the file, or for each file of the folder.
std::map<std::string, std::string> file_hashes(const Path& path);

}  // namespace step5::certify
