#include "conformance/backends.hpp"
#include "conformance/resume/recording.hpp"
#include "fixtures/fixtures.hpp"
#include "golden/token_file.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "tools/cli/device_options.hpp"
#include "tools/cli/image_options.hpp"
#include "tools/cli/lists.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct RecordArguments {
  std::string model;
  std::string tokens;
  std::optional<Index> random_tokens;
  std::string tile;
  std::optional<Index> random_tile;
  ImageOptions image;
  bool mtp = false;
  std::string out;
  std::string digest;
  std::string resume;
  std::string backend = "cpu";
  bool emulate = false;
  std::optional<Index> prefill;
  std::optional<Index> chunk;
  std::string rows;
  Selection selection;
  DeviceOptions device;
};

std::vector<Token> choose_tokens(const RecordArguments& options, const Model& model) {
  if (!options.random_tokens) {
    return checked_tokens(model.config, read_prompt_file(options.tokens), options.tokens);
  }
  check_length(model.config, *options.random_tokens, model.name);
  return random_tokens(model.config, seed_of(model), *options.random_tokens);
}

Backend choose_backend(const RecordArguments& options) {
  const Backend backend = backend_named(options.backend);
  if (!options.emulate) return backend;
  if (backend < Backend::cuda) throw InputError("--emulate-dot16 needs --backend cuda");
  return Backend::cuda_emulated;
}

/// Opened before the run, so that a bad path costs none.
class DigestFile {
 public:
  explicit DigestFile(const std::string& path) {
    if (!path.empty()) file_.emplace(path);
  }

  void commit(Digest digest, const Model& model, Backend backend, const Metadata& input) {
    if (!file_) return;
    digest.provenance = {{"step5", STEP5_VERSION},
                         {"arithmetic", std::to_string(arithmetic_version)},
                         {"model", model.name},
                         {"backend", std::string(name_of(backend))}};
    digest.provenance.insert(input.begin(), input.end());
    file_->commit(to_text(digest));
  }

 private:
  std::optional<AtomicFile> file_;
};

void record_tokens(RecordArguments options, Backend backend) {
  const Model model =
      options.mtp ? with_stages(open_model(options.model)) : open_model(options.model);
  for (const std::string& warning : warnings_about(model.config)) warn(warning);
  const std::vector<Token> tokens = choose_tokens(options, model);
  const Index count = std::ssize(tokens);
  if (options.prefill > count) {
    throw InputError("--prefill is {}, expected at most the {} tokens", *options.prefill, count);
  }
  if (!options.rows.empty()) options.selection.rows = parse_list(options.rows, count, "--rows");

  resume::Recording recording(model, tokens, options.selection, options.out, options.resume,
                              options.image.rows(options.tokens));
  write_error(recording.notice());
  DigestFile digest_file(options.digest);
  const std::vector<Index> passes =
      prefill_then_decode(count, options.prefill.value_or(count), options.chunk.value_or(count));
  const std::unique_ptr<Engine> engine = options.device.make_engine(backend, model);
  const Digest digest = [&] {
    StatusLine progress;
    return recording.run(*engine, passes, std::ref(progress));
  }();

  digest_file.commit(digest, model, backend,
                     {{"tokens", options.random_tokens ? "random" : options.tokens},
                      {"prefill", std::to_string(options.prefill.value_or(count))}});
  recording.remove_progress();
  options.device.report(*engine);
  print_out("logits_hash = {}\n", digest.logits_hash);
}

void record_tower(RecordArguments options, Backend backend) {
  if (options.mtp || !options.image.files.empty() || options.prefill || options.chunk ||
      !options.resume.empty()) {
    throw InputError(
        "a tile goes with none of --mtp, --image-rows, --prefill, --chunk and --resume");
  }
  std::optional<ImageInput> tile;
  if (!options.random_tile) tile = read_tile(options.tile);
  const Model model =
      tower_of(open_for_tower(options.model), tile ? tile->side() : *options.random_tile,
               tile ? tile->origin : "--random-tile");
  if (!tile) tile = random_tile(seed_of(model), *options.random_tile);
  const std::vector<Token> patches = patch_numbers(model.config);
  if (!options.rows.empty())
    options.selection.rows = parse_list(options.rows, std::ssize(patches), "--rows");

  Recorder recorder(model.config, patches, options.selection, options.out, {}, tile);
  DigestFile digest_file(options.digest);
  const std::unique_ptr<Engine> engine = options.device.make_engine(backend, model);
  const Digest digest = record_tile(*engine, *tile, recorder);
  digest_file.commit(digest, model, backend,
                     {{"tile", options.random_tile ? "random" : options.tile}});
  options.device.report(*engine);
  print_out("image_rows_hash = {}\n", digest.logits_hash);
}

ExitStatus run(const RecordArguments& options) {
  if (options.out.empty() && options.digest.empty()) {
    throw InputError("expected --out, --digest or both");
  }
  const int prompts = !options.tokens.empty() + options.random_tokens.has_value();
  const int tiles = !options.tile.empty() + options.random_tile.has_value();
  if (prompts + tiles != 1) {
    throw InputError(
        "expected exactly one of --tokens and --random-tokens, or of --tile and --random-tile");
  }
  std::vector inputs{options.tokens, options.tile};
  inputs.insert(inputs.end(), options.image.files.begin(), options.image.files.end());
  for (const std::string& input : inputs) {
    refuse_to_overwrite(options.out, input);
    refuse_to_overwrite(options.digest, input);
  }
  (tiles > 0 ? record_tower : record_tokens)(options, choose_backend(options));
  return exit_passed;
}

}  // namespace

Action record(Command& command) {
  const auto o = std::make_shared<RecordArguments>();
  command.describe("Run the model and write a trace",
                   "step5 record --model synth:mini --random-tokens 100 --out mini.safetensors");
  command.add_model(o->model);
  command.add("--tokens", o->tokens, "Token ids: JSON, text, .npy, or a trace").value("FILE");
  command.add("--random-tokens", o->random_tokens, 1, INT64_MAX, "Draw ids from the model's seed");
  o->image.declare(command);
  command.flag("--mtp", o->mtp, "Also run the stages of multi-token prediction");
  command.add("--tile", o->tile, "Run the vision tower instead, on the tensor `pixels`")
      .value("FILE");
  command.add("--random-tile", o->random_tile, 1, INT32_MAX,
              "The same, on a drawn tile with a side of so many pixels");
  command.add("--out", o->out, "The trace to write").value("TRACE");
  command.add("--digest", o->digest, "Write a hash for each tap").value("FILE");
  command.add("--resume", o->resume, "Keep finished layers here, and go on from those that are")
      .value("DIR");
  command.add("--backend", o->backend, "scalar, cpu (default) or cuda").value("NAME");
  command.flag("--emulate-dot16", o->emulate, "With cuda: leave the tensor cores unused");
  command.add("--prefill", o->prefill, 0, INT64_MAX,
              "Tokens to prefill; the rest go one by one (default: all)");
  command.add("--chunk", o->chunk, 1, INT64_MAX, "Prefill this many tokens at a time");
  command.add("--taps", o->selection.globs, "Patterns such as 'layers.*.out,logits'").value("GLOB");
  command.add("--rows", o->rows, "Positions to keep, such as 0,7,20-23").value("LIST");
  command.flag("--history", o->selection.history,
               "With --rows: keep all rows of the taps that attention looks back on");
  o->device.declare(command);
  command.add_threads();
  return [o] { return run(*o); };
}

}  // namespace step5::commands
