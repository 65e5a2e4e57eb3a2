// Stock llama.cpp as a port: step5 certify --profile llama.cpp -- step5-llama

#include <xxhash.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "conformance/certify/protocol/wanted.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "tools/adapters/llama_cpp/conversion.hpp"
#include "tools/adapters/llama_cpp/session.hpp"

namespace step5::llama {
namespace {

const std::map<std::string, ggml_type> cache_types{
    {"f32", GGML_TYPE_F32},   {"f16", GGML_TYPE_F16},   {"q8_0", GGML_TYPE_Q8_0},
    {"q5_1", GGML_TYPE_Q5_1}, {"q5_0", GGML_TYPE_Q5_0}, {"q4_1", GGML_TYPE_Q4_1},
    {"q4_0", GGML_TYPE_Q4_0}};

struct Arguments {
  std::string input;
  std::string weights = "BF16";
  std::string cache = "f16";
  std::string flash_attention = "on";
  std::string keep;
  std::string gguf;
};

class Port {
 public:
  explicit Port(const Arguments& arguments) : arguments_(arguments) {
    settings_.flash_attention = arguments.flash_attention == "on";
    settings_.keys = settings_.values = cache_types.at(arguments.cache);
    // llama.cpp has quantised values in flash attention alone.
    if (!settings_.flash_attention && ggml_is_quantized(settings_.values))
      settings_.values = GGML_TYPE_F16;
  }

  certify::Reply answer(const certify::Job& job) {
    certify::Reply reply{.id = job.id,
                         .versions = {{"ggml", ggml_version()},
                                      {"weights", arguments_.weights},
                                      {"keys", ggml_type_name(settings_.keys)},
                                      {"values", ggml_type_name(settings_.values)},
                                      {"flash attention", arguments_.flash_attention}},
                         .more = true};
    try {
      reply.weights = run(job);
    } catch (const InputError& error) {
      reply.status = certify::Reply::Status::unsupported;
      reply.reason = error.what();
    } catch (const EnvironmentError& error) {
      reply.status = certify::Reply::Status::failed;
      reply.reason = error.what();
    }
    return reply;
  }

 private:
  /// Returns the GGUF that it ran.
  Path run(const certify::Job& job) {
    if (job.kind == "schedule")
      throw InputError("no schedules: certify llama-server with --server");
    if (job.kind != "model" && job.kind != "batch") throw InputError("no {} jobs", job.kind);
    const Model model = open_model(job.model);
    const Index limit = certify::dense_limit(model.config);
    for (const certify::Sequence& sequence : job.sequences) {
      if (sequence.length() > limit)
        throw InputError("llama.cpp has no indexer, which is needed past {} tokens", limit);
    }
    Path gguf = gguf_of(model, job);
    if (gguf != loaded_path_) {
      loaded_.reset(llama_model_load_from_file(gguf.c_str(), llama_model_default_params()));
      loaded_path_ = loaded_ ? gguf : Path();
    }
    if (!loaded_) throw EnvironmentError("llama.cpp could not load {}", gguf.string());
    run_sequences(*loaded_, model.config, settings_, job.sequences);
    return gguf;
  }

  /// The harness reads it after the reply, and perhaps after this process has gone.
  Path gguf_of(const Model& model, const certify::Job& job) {
    if (made_.contains(job.model)) return made_.at(job.model);
    // Folders of one name may hold other weights in another run.
    std::string sample = read_file(job.model / config_file_name);
    for (const TensorSpec& spec : model.tensors) {
      const Matrix row = model.source->read(spec, 0, 1);
      sample.append(reinterpret_cast<const char*>(row.data), row.bytes().size());
    }
    const Path folder = arguments_.keep.empty() ? job.folder() : Path(arguments_.keep);
    const Path path = std::filesystem::absolute(
        folder / fmt::format("{}-{:08x}-{}.gguf", job.model.filename().string(),
                             XXH32(sample.data(), sample.size(), 0), arguments_.weights));
    make_folder(folder);
    if (!std::filesystem::exists(path))
      write_gguf(model, arguments_.weights, Reader::library, path);
    return made_[job.model] = path;
  }

  const Arguments& arguments_;
  Settings settings_;
  std::map<Path, Path> made_;
  Path loaded_path_;
  llama_model_ptr loaded_;
};

void run(const Arguments& arguments) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void* /*user*/) {
        if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
      },
      nullptr);
  ggml_backend_load_all();
  llama_backend_init();
  if (!arguments.gguf.empty())
    return write_gguf(open_model(arguments.input), arguments.weights, Reader::server,
                      arguments.gguf);
  Port port(arguments);
  std::string path = arguments.input;
  do {
    const certify::Job job = certify::read_job(path);
    write_file(job.reply, reply_text(port.answer(job)));
  } while (std::getline(std::cin, path));
}

}  // namespace
}  // namespace step5::llama

int main(int argc, char** argv) {
  using namespace step5;
  llama::Arguments arguments;
  try {
    CLI::App app("Stock llama.cpp as a port of Step-5, up to the length that needs the indexer");
    app.footer("Example: step5 certify --profile llama.cpp --tier dense -- step5-llama");
    app.add_option("input", arguments.input, "A job of certify or bisect; with --gguf, a model")
        ->required();
    app.add_option("--weights", arguments.weights, "The GGUF's type (default: BF16)")
        ->check(CLI::IsMember(llama::weight_types()));
    app.add_option("--cache", arguments.cache, "The KV cache's type (default: f16)")
        ->check(CLI::IsMember(llama::cache_types));
    app.add_option("--flash-attention", arguments.flash_attention, "The default is on")
        ->check(CLI::IsMember({"on", "off"}));
    app.add_option("--keep", arguments.keep, "Write GGUFs to this folder, and use those there");
    app.add_option("--gguf", arguments.gguf, "Only write the model to this file");
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app.exit(error) == 0 ? 0 : 2;
    }
    llama::run(arguments);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "step5-llama: " << error.what() << '\n';
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 3;
  }
}
