// Whenever the process dies, each weight is in a source shard or in a shard that the journal lists.
// So the order is always: write, sync, read back, record, sync, and only then remove.
#include "golden/converter/convert.hpp"

#include <algorithm>

#include "fixtures/text/bundled.hpp"
#include "golden/converter/checksum.hpp"
#include "golden/converter/settings.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"

namespace step5::converter {
namespace {

using Jobs = std::span<const Job* const>;

// Room for what is not tensors: the settings and two copies of the journal, and each header entry.
constexpr Index settings_bytes = Index{4} << 20;
constexpr Index entry_bytes = 512;

/// Counts the bytes of one stage.
std::function<void(Index)> meter(const Options& options, std::string_view stage, Index total) {
  return [&options, stage, total, done = std::make_shared<Index>(0)](Index bytes) {
    *done += bytes;
    if (options.progress) options.progress(stage, *done, total);
  };
}

/// The recorded shards that are missing or have changed.
std::set<std::string> damaged_shards(const Journal& journal, const Path& folder,
                                     const Options& options) {
  Index total = 0;
  for (const auto& [name, shard] : journal.shards) total += shard.bytes;
  const auto advance = meter(options, "verifying", total);
  std::set<std::string> damaged;
  for (const auto& [name, shard] : journal.shards) {
    if (read_back(folder / name, advance) != shard.checksum) damaged.insert(name);
  }
  return damaged;
}

Conversion summary_of(const Journal& journal, Index reused) {
  Conversion summary{.shards = std::ssize(journal.shards), .shards_reused = reused};
  for (const auto& [name, shard] : journal.shards) {
    summary.bytes += shard.bytes;
    summary.tensors.insert(summary.tensors.end(), shard.tensors.begin(), shard.tensors.end());
  }
  return summary;
}

void require_recipe(const Journal& journal, const Path& folder, Recipe recipe) {
  if (journal.recipe == recipe) return;
  throw InputError("{}: holds a conversion with the recipe {}, expected {}", folder.string(),
                   name_of(journal.recipe), name_of(recipe));
}

std::set<std::string> needs_of(Jobs jobs) {
  std::set<std::string> shards;
  for (const Job* job : jobs) shards.insert(job->needs.begin(), job->needs.end());
  return shards;
}

class Run {
 public:
  Run(const Source& source, const LockedFolder& folder, Journal journal, const Options& options)
      : source_(source),
        folder_(folder),
        options_(options),
        journal_(std::move(journal)),
        plan_(source, options.recipe) {
    if (!in_place()) companions_ = companions_of(source, folder.path());
  }

  /// An InputError if one of the source's files has the name of one that is written.
  void refuse_clashes() const {
    for (const Path& name : own_files()) {
      if (source_.folder().empty() || !std::filesystem::exists(source_.folder() / name)) continue;
      throw InputError("{}: holds {}, expected no files of another conversion",
                       source_.folder().string(), name.string());
    }
  }

  Conversion complete() {
    const std::vector<const Job*> pending = unfinished_jobs();
    Conversion result = summary_of(journal_, std::ssize(journal_.shards));
    if (!pending.empty() || !journal_.finished) {
      make_shards(pending);
      finish();
      result = summary_of(journal_, result.shards_reused);
    }
    result.left_out = companions_.left_out;
    return result;
  }

 private:
  bool in_place() const { return journal_.replaced.has_value(); }

  std::set<Path> own_files() const {
    std::set<Path> names{journal_file_name, record_file_name};
    for (const Job& job : plan_.jobs()) names.insert(job.name);
    return names;
  }

  /// Forgets the shards that fail verification, so that they are made again.
  std::vector<const Job*> unfinished_jobs() {
    bool same_source = journal_.source_identity == source_.identity();
    for (const Job& job : plan_.jobs()) {
      const auto done = journal_.shards.find(job.name);
      if (!same_source || done == journal_.shards.end() || !source_.has(job.source_shard)) continue;
      same_source = done->second.source_sample == source_.sample(job.source_shard);
    }
    if (!same_source) {
      throw InputError("{}: holds a conversion of another checkpoint, expected one of {}",
                       folder_.path().string(), source_.model().name);
    }
    for (const std::string& name : damaged_shards(journal_, folder_.path(), options_)) {
      journal_.shards.erase(name);
    }
    std::vector<const Job*> pending;
    for (const Job& job : plan_.jobs()) {
      if (!journal_.shards.contains(job.name)) pending.push_back(&job);
    }
    return pending;
  }

  /// Finds all that can be found wrong without reading the weights themselves.
  void check_source(Jobs pending, const Quantizer& quantizer) const {
    for (const Job* job : pending) {
      for (const std::string& shard : job->needs) {
        if (source_.has(shard)) continue;
        throw InputError("{}: is missing, expected it to make {} from",
                         (source_.folder() / shard).string(), job->name);
      }
    }
    source_.validate(needs_of(pending));
    for (const Job* job : pending) {
      for (const Target& target : job->targets) quantizer.check_scales(target.own);
      source_.release_pages();
    }
  }

  /// The most that the folder will grow.
  Index space_needed(Jobs pending) const {
    std::set<std::string> held = needs_of(pending);
    Index growth = companions_.bytes + settings_bytes;
    Index peak = growth;
    for (std::size_t i = 0; i < pending.size(); ++i) {
      for (const TensorSpec& spec : plan_.results(*pending[i]))
        growth += spec.bytes() + entry_bytes;
      peak = std::max(peak, growth);
      if (!in_place()) continue;
      const std::set<std::string> still_held = needs_of(pending.subspan(i + 1));
      for (const std::string& shard : held) {
        const Path path = folder_.path() / shard;
        if (still_held.contains(shard) || std::filesystem::hard_link_count(path) > 1) continue;
        growth -= static_cast<Index>(std::filesystem::file_size(path));
      }
      held = still_held;
    }
    return peak;
  }

  void remove_spent_shards(Jobs pending) const {
    source_.unmap();
    if (!in_place()) return;
    const std::set<std::string> needed = needs_of(pending);
    for (const std::string& shard : source_.shards()) {
      if (!needed.contains(shard)) folder_.remove(shard);
    }
  }

  void remove_leftovers(Jobs pending) const {
    std::set<Path> names = own_files();
    names.insert(
        {config_file_name, index_file_name, quant_config_file_name, text::tokenizer_file_name});
    names.insert(companions_.files.begin(), companions_.files.end());
    folder_.remove_scratch(names);
    for (const Job* job : pending) folder_.remove(job->name);
  }

  void make_shards(Jobs pending) {
    std::function<void(Index)> count;
    const auto advance = [&](Index bytes) {
      source_.release_pages();
      count(bytes);
    };
    Quantizer quantizer(
        {[&](const std::string& name) { return source_.origin_of(name); }, advance});
    check_source(pending, quantizer);
    Index work = 0;
    for (const Job* job : pending) work += plan_.work(*job);
    count = meter(options_, "converting", work);

    remove_leftovers(pending);
    folder_.sync();  // the journal that was read may not have reached the disk
    remove_spent_shards(pending);
    require_free_space(folder_.path(), space_needed(pending), "the conversion");
    folder_.write(journal_file_name, journal_.text());
    while (!pending.empty()) {
      const Job& job = *pending.front();
      journal_.shards[job.name] = plan_.write(job, folder_.path(), quantizer, advance);
      folder_.sync();
      folder_.write(journal_file_name, journal_.text());
      pending = pending.subspan(1);
      remove_spent_shards(pending);
    }
  }

  void finish() {
    for (const Path& name : companions_.files) folder_.copy(name, source_.folder());
    if (source_.folder().empty()) {
      folder_.write(text::tokenizer_file_name, text::synthetic_tokenizer().json);
    }
    write_settings(source_, plan_, folder_);
    journal_.replaced.reset();
    folder_.write(record_file_name, journal_.text());
    folder_.remove(journal_file_name);
  }

  const Source& source_;
  const LockedFolder& folder_;
  const Options& options_;
  Journal journal_;
  ConversionPlan plan_;
  Companions companions_;
};

}  // namespace

Conversion convert(const std::string& model, const Path& out, const Options& options) {
  const Source source = Source::open(model);
  const LockedFolder folder(out, "conversion");
  if (!source.folder().empty() && std::filesystem::equivalent(source.folder(), out)) {
    throw InputError("{}: is the source itself, expected another folder or --in-place", model);
  }
  std::optional<Journal> journal = Journal::read(out);
  if (!journal) {
    folder.remove_scratch({journal_file_name});
    folder.require_empty();
    journal = Journal{options.recipe, source.identity()};
  }
  if (journal->replaced) {
    throw InputError("{}: is being converted in place, expected another folder", out.string());
  }
  require_recipe(*journal, out, options.recipe);
  Run run(source, folder, *journal, options);
  run.refuse_clashes();
  return run.complete();
}

Conversion convert_in_place(const Path& folder, const Options& options) {
  if (!std::filesystem::is_directory(folder)) {
    throw InputError("{}: is not a folder, expected one to convert in place", folder.string());
  }
  const LockedFolder output(folder, "conversion");
  const std::optional<Journal> earlier = Journal::read(folder);
  if (earlier) require_recipe(*earlier, folder, options.recipe);
  if (earlier && earlier->finished) {
    const std::set<std::string> damaged = damaged_shards(*earlier, folder, options);
    if (damaged.empty()) return summary_of(*earlier, std::ssize(earlier->shards));
    throw InputError("{}: is missing or has changed, expected the checksum in {}",
                     (folder / *damaged.begin()).string(), record_file_name);
  }
  if (earlier && !earlier->replaced) {
    throw InputError("{}: is the output of an unfinished conversion, expected it after --out",
                     folder.string());
  }

  const Source source = earlier ? Source::open(folder, *earlier->replaced)
                                : Source::open(folder, read_listing(folder));
  for (const std::string& shard : source.shards()) output.require_own(shard);
  for (const char* name : {config_file_name, index_file_name, quant_config_file_name}) {
    output.require_own(name);
  }
  Run run(source, output,
          earlier.value_or(Journal{options.recipe, source.identity(), {}, source.listing()}),
          options);
  if (!earlier) run.refuse_clashes();
  return run.complete();
}

}  // namespace step5::converter
