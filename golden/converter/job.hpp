// One new shard is made from each shard of the source. It is the unit of resuming.
#pragma once

#include "golden/converter/journal.hpp"
#include "golden/converter/quantizer.hpp"

namespace step5::converter {

struct Job {
  std::string name;  ///< of the new shard
  std::string source_shard;
  std::vector<Target> targets;
  /// Every source shard that is read. A stack's scales and its partner may be in others.
  std::set<std::string> needs;
};

/// The jobs, and what they do to tensors. It comes from the config and the index alone, so it is
/// the same after shards have been removed.
class ConversionPlan {
 public:
  ConversionPlan(const Source& source, Recipe recipe);

  const std::vector<Job>& jobs() const { return jobs_; }
  /// Whether the new index lists this tensor.
  bool lists(const std::string& tensor) const;

  // These open the job's source shard.
  /// The tensors that are carried over as they are.
  std::vector<TensorSpec> copies(const Job& job) const;
  std::vector<TensorSpec> results(const Job& job) const;
  /// The source's bytes that write() finishes.
  Index work(const Job& job) const;
  /// Makes the shard, syncs it and reads it back. Progress goes to `advance`, as in the quantiser.
  ShardRecord write(const Job& job, const Path& folder, Quantizer& quantizer,
                    const std::function<void(Index)>& advance) const;

 private:
  const Source& source_;
  std::vector<Job> jobs_;
  std::set<std::string> consumed_;
  std::set<std::string> produced_;
};

}  // namespace step5::converter
