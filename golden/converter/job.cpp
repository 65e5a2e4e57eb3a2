#include "golden/converter/job.hpp"

#include "golden/converter/checksum.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::converter {

ConversionPlan::ConversionPlan(const Source& source, Recipe recipe) : source_(source) {
  const std::vector<Target> targets = targets_of(source.model(), recipe);
  source.validate({});
  const std::set<std::string> shards = source.shards();
  std::map<std::string, std::size_t> job_of;
  for (const std::string& shard : shards) {
    job_of[shard] = jobs_.size();
    const std::string name =
        fmt::format("model-nvfp4-{:05}-of-{:05}.safetensors", jobs_.size() + 1, shards.size());
    jobs_.push_back({name, shard, {}, {shard}});
  }
  for (const Target& target : targets) {
    Job& job = jobs_[job_of.at(source.shard_of(target.own.name()))];
    job.targets.push_back(target);
    for (const TensorSpec& spec : target.sources()) {
      job.needs.insert(source.shard_of(spec.name));
      consumed_.insert(spec.name);
    }
    for (const TensorSpec& spec : target.results()) produced_.insert(spec.name);
  }
}

bool ConversionPlan::lists(const std::string& tensor) const {
  return produced_.contains(tensor) || source_.listing().index.shard_of.contains(tensor);
}

std::vector<TensorSpec> ConversionPlan::copies(const Job& job) const {
  std::vector<TensorSpec> specs;
  for (const TensorSpec& spec : source_.tensors_in(job.source_shard)) {
    if (consumed_.contains(spec.name)) continue;
    if (produced_.contains(spec.name)) {
      throw InputError("{}: holds tensor {}, expected no NVFP4 scales before converting",
                       (source_.folder() / job.source_shard).string(), spec.name);
    }
    specs.push_back(spec);
  }
  return specs;
}

std::vector<TensorSpec> ConversionPlan::results(const Job& job) const {
  std::vector<TensorSpec> specs = copies(job);
  for (const Target& target : job.targets) {
    for (const TensorSpec& spec : target.results()) specs.push_back(spec);
  }
  return specs;
}

Index ConversionPlan::work(const Job& job) const {
  Index bytes = 0;
  for (const TensorSpec& spec : copies(job)) bytes += spec.bytes();
  for (const Target& target : job.targets) bytes += target.own.values.spec.bytes();
  return bytes;
}

ShardRecord ConversionPlan::write(const Job& job, const Path& folder, Quantizer& quantizer,
                                  const std::function<void(Index)>& advance) const {
  const Path path = folder / job.name;
  const std::vector<TensorSpec> specs = results(job);
  SafetensorsWriter writer(path, specs, {{"format", "pt"}});
  ShardChecksum checksum(specs);
  const auto append = [&](const std::string& tensor, std::span<const std::byte> bytes) {
    writer.append(tensor, bytes);
    checksum.add(tensor, bytes);
  };

  ShardRecord record;
  for (const Target& target : job.targets) {
    record.tensors.push_back(quantizer.quantize(target, append));
  }
  for (const TensorSpec& spec : copies(job)) {
    if (spec.elements() == 0) continue;
    const Index piece_rows = ceil_div(piece_bytes, spec.bytes() / spec.rows());
    for (Index row = 0; row < spec.rows(); row += piece_rows) {
      const Matrix piece =
          source_.read(job.source_shard, spec, row, std::min(piece_rows, spec.rows() - row));
      append(spec.name, piece.bytes());
      advance(std::ssize(piece.bytes()));
    }
  }
  writer.commit();

  record.checksum = checksum.hex();
  if (read_back(path, [&](Index /*bytes*/) { advance(0); }) != record.checksum) {
    throw EnvironmentError("{}: reads back other bytes than were written", path.string());
  }
  record.bytes = static_cast<Index>(std::filesystem::file_size(path));
  record.source_sample = source_.sample(job.source_shard);
  return record;
}

}  // namespace step5::converter
