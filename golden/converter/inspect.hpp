// What a checkpoint folder holds, from its headers and its norm weights. The folder may be
// incomplete.
#pragma once

#include <map>
#include <optional>

#include "ref_cpu/base/file.hpp"
#include "ref_cpu/checkpoint/config.hpp"

namespace step5::converter {

/// The formats are "BF16", "FP8" and "NVFP4". Where parts differ, they are joined as "BF16+NVFP4".
struct LayerSurvey {
  LayerConfig kind;
  std::string attention;
  std::string feed_forward;         ///< the dense layer's matrices, or the shared expert's
  std::vector<std::string> stacks;  ///< gate, up and down; empty in a dense layer
  bool assumed = false;             ///< no file lists the layer, so the formats are the config's
};

struct Tally {
  Index tensors = 0;
  Index bytes = 0;

  void add(Index tensor_bytes) {
    ++tensors;
    bytes += tensor_bytes;
  }
};

struct ShardSurvey {
  std::string name;
  std::string state;  ///< "whole", "truncated", "missing" or "unreadable"
  Index bytes = 0;
};

/// A prediction stage or the vision tower, where the config describes it.
struct PartSurvey {
  std::string name;   ///< "mtp.0" or "vision"
  std::string state;  ///< "complete", "incomplete", "mismatched" or "absent"
  Tally expected;
  Tally present;
};

struct Inspection {
  std::string path;
  std::optional<Config> config;
  std::vector<LayerSurvey> layers;
  std::vector<ShardSurvey> shards;

  Tally experts;  ///< what the config asks for: the routed experts with their scales,
  Tally rest;     ///< and everything else
  Tally present;  ///< how much of both is there, in full and of the right type and shape
  std::map<std::string, Tally> skipped;  ///< what the text model does not use, by kind
  std::vector<std::string> unlisted_shards;

  std::vector<std::string> missing;
  std::vector<std::string> mismatches;
  std::vector<std::string> warnings;
  std::vector<PartSurvey> parts;

  bool is_usable() const { return missing.empty() && mismatches.empty(); }
};

/// `path` is a checkpoint folder, or a config.json by itself. An InputError if the config or the
/// index cannot be understood.
Inspection inspect(const Path& path);

std::string terminal_report(const Inspection& inspection);
std::string json_report(const Inspection& inspection);

}  // namespace step5::converter
