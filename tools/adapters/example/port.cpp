// A port that links nothing of step5, and speaks its protocol: step5 certify -- example_port

#include <iostream>
#include <memory>

#include "engine.hpp"

namespace {

Json refusal(const std::string& reason) { return {{"status", "unsupported"}, {"reason", reason}}; }

Json answer(const Json& job) {
  if (job.at("kind") != "model") return refusal("model jobs only");
  if (job.at("experts") != "bf16") return refusal("BF16 weights only");
  Checkpoint weights(job.at("model"));
  const std::vector<std::int32_t> tokens = job.at("tokens");
  const Json& sparse = weights.config.at("sparse_config");
  const int dense_limit = (int(sparse.at("topk")) + 1) * int(sparse.at("region_block_size"));
  if (std::ssize(tokens) > dense_limit) return refusal("no sparse attention");

  step5_writer trace;
  step5_open(&trace, job.at("out").get<std::string>().c_str());
  const std::unique_ptr<step5_writer, decltype(&step5_discard)> closer(&trace, step5_discard);
  Engine engine(weights, trace, job.at("taps"));
  for (std::size_t i = 0; i < tokens.size(); ++i) engine.step(tokens[i], i + 1 == tokens.size());
  if (step5_commit(&trace) != 0) throw std::runtime_error(trace.error);
  return {{"status", "done"}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("expected a job; run step5 certify -- example_port");
  const Json job = Json::parse(std::ifstream(argv[1]));
  Json reply = answer(job);
  reply["id"] = job.at("id");
  std::ofstream file(job.at("reply").get<std::string>());
  return file << reply << std::flush ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "example_port: " << error.what() << '\n';
  return 1;
}
