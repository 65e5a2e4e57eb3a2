#include "conformance/certify/protocol/server.hpp"

#include "conformance/certify/protocol/scheduler.hpp"
#include "conformance/port/port.hpp"
#include "conformance/text/answers.hpp"
#include "conformance/text/judge.hpp"
#include "conformance/vectors/vectors.hpp"
#include "golden/recorder.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "ref_cpu/checkpoint/shards.hpp"

namespace step5::certify {
namespace {

/// The job's checkpoint, without the layers that no sequence needs.
Model model_for(const Job& job) {
  const Model whole = open_checkpoint(job.model);
  if (job.sequences[0].has_tile()) return tower_of(whole, job.sequences[0].image->side());
  if (job.sequences[0].has_stages()) return with_stages(whole);
  Config config = whole.config;
  Index layers = 1;
  for (const Sequence& sequence : job.sequences) {
    layers = std::max(layers, sequence.last_layer.value_or(INT32_MAX) + 1);
  }
  config.layers.resize(std::min(layers, std::ssize(config.layers)));
  return {whole.name, config, whole.source};
}

void run_simulated(const Model& model, const Sequence& sequence, const Fault* fault) {
  const Graph graph(model, sequence.length());
  const port::Run values =
      port::run(graph, sequence.tokens, port::random_style(default_seed),
                {fault != nullptr ? &fault->variants.front() : nullptr}, sequence.image);
  const auto is_wanted = [&](TapId id) { return sequence.taps.contains(*parse_tap(id.name())); };
  port::write_trace(graph, sequence.tokens, values, is_wanted, sequence.out, sequence.image);
}

void run_tower(const Model& model, Sequence sequence, const ServerOptions& options) {
  sequence.tokens = patch_numbers(model.config);
  if (options.simulates) return run_simulated(model, sequence, options.fault);
  Recorder recorder(
      model.config, sequence.tokens,
      {.globs = tap_names(sequence.taps), .rows = sequence.rows, .whole = sequence.whole},
      sequence.out, {}, sequence.image);
  record_tile(*make_engine(options.backend, model), *sequence.image, recorder);
}

void run_sequences(const Job& job, const ServerOptions& options) {
  const Model model = model_for(job);
  if (model.config.is_tower()) return run_tower(model, job.sequences[0], options);
  for (const Sequence& sequence : job.sequences) {
    checked_tokens(model.config, std::vector<Index>(sequence.tokens.begin(), sequence.tokens.end()),
                   job.id);
    if (sequence.length() <= options.max_tokens.value_or(INT64_MAX)) continue;
    throw InputError("{} tokens, expected at most {}", sequence.length(), *options.max_tokens);
  }
  if (!options.simulates) return run_job(*make_engine(options.backend, model), job);
  if (!job.steps.empty()) throw InputError("the simulated port keeps no caches");
  for (const Sequence& sequence : job.sequences) run_simulated(model, sequence, options.fault);
}

void answer_text(const Job& job) {
  const text::Suite suite = text::suite_named(job.kind);
  std::optional<text::Tokenizer> tokenizer;
  if (needs_tokenizer(suite)) tokenizer.emplace(text::open_tokenizer(job.tokenizer).spec());
  std::string answers;
  for (const text::JsonLine& line : text::read_json_lines(read_file(job.cases), job.cases)) {
    const text::Field item = line.field();
    answers +=
        to_json(suite == text::Suite::tokenize     ? text::answer_tokenize(*tokenizer, item)
                : suite == text::Suite::detokenize ? text::answer_detokenize(*tokenizer, item)
                : suite == text::Suite::frame      ? text::answer_frame(item)
                : suite == text::Suite::tile       ? text::answer_tile(item)
                                                   : text::answer_parse(item)) +
        "\n";
  }
  write_file(job.out, answers);
}

}  // namespace

Reply serve_job(const Job& job, const ServerOptions& options) {
  Reply reply{.id = job.id, .versions = {{"step5", STEP5_VERSION}}};
  reply.versions["backend"] = options.simulates ? "simulated" : name_of(options.backend);
  if (options.fault != nullptr) reply.versions["fault"] = options.fault->id;
  try {
    if (!job.sequences.empty()) {
      run_sequences(job, options);
    } else if (!job.vectors.empty()) {
      if (options.simulates) throw InputError("the simulated port has no single kernels");
      vectors::Folder(job.vectors)
          .answer(vectors::backend_kernel(std::string(name_of(options.backend))), job.out);
    } else if (!job.cases.empty()) {
      answer_text(job);
    } else {
      throw InputError("jobs of the kind \"{}\" are unknown", job.kind);
    }
  } catch (const InputError& error) {
    reply.status = Reply::Status::unsupported;
    reply.reason = error.what();
  } catch (const EnvironmentError& error) {
    reply.status = Reply::Status::failed;
    reply.reason = error.what();
  }
  return reply;
}

}  // namespace step5::certify
