// The fuzz targets. docs/limits.md says how they are run.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "golden/recorder.hpp"

namespace step5::fuzz {

using Seeds = std::vector<std::string>;

struct Target {
  /// Parses the input, and uses the result. Anything but a return or an InputError is a finding.
  void (*run)(std::string_view input);
  /// Small inputs that are accepted.
  Seeds (*seeds)();
};

extern const Target safetensors, config, shard_index;  // checkpoints.cpp
extern const Target tokenizer, tool_calls;             // text.cpp
extern const Target trace;                             // traces.cpp
extern const Target torch_file, gguf;                  // foreign_files.cpp
extern const Target port_reply, server_reply;          // ports.cpp
extern const Target progress;                          // progress.cpp
extern const Target profile, job, others;              // others.cpp

/// Makes a finding of a promise that is not kept.
void promise(bool is_kept, std::string_view what);

/// A file of the source tree.
Path in_tree(const Path& relative);

/// This process's own folder.
const Path& scratch();
/// Writes a file there, without waiting for the disk.
Path put(const Path& name, std::string_view bytes);
/// Copies a folder of the source tree there.
Path copy_of(const Path& relative);

/// JSON without its white space, which no mutation should be spent on.
std::string compact(std::string_view json);
std::string compact_file(const Path& relative);

/// A model with every kind of tap, and a few thousand weights.
std::string small_config();
const Model& small_model();
/// The bytes of a trace of that model.
std::string recorded(const Selection& selection);

/// Several parsers as one target: the first byte chooses.
void run_one_of(std::span<const Target> targets, std::string_view input);
Seeds seeds_of_each(std::span<const Target> targets);

}  // namespace step5::fuzz
