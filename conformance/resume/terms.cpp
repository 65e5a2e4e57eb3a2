#include "conformance/resume/terms.hpp"

#include "golden/converter/checksum.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::resume {
namespace {

using converter::Checksum;

/// Those that the tensors' shapes do not show.
std::string settings_text(const Config& c) {
  std::string text = fmt::format("{} {} {} {} {} {} {} {} {}", c.eps, c.heads.groups, c.window,
                                 c.indexer.heads.groups, c.indexer.rope_span, c.indexer.region,
                                 c.indexer.topk, c.slots, c.routed_scale);
  for (const LayerConfig& layer : c.layers) {
    text += fmt::format("; {} {} {} {}", layer.rope.span, layer.rope.theta, layer.swiglu_limit,
                        layer.shared_limit);
  }
  return text;
}

void add_rows(Checksum& checksum, const Model& model, const TensorSpec& spec,
              const std::vector<Index>& first_rows, Index count) {
  checksum.add(spec.name + " " + spec.describe());
  try {
    for (const Index row : first_rows) checksum.add(model.source->read(spec, row, count).bytes());
  } catch (const InputError&) {
    checksum.add("absent");  // a check of some layers needs only their shards
  }
}

}  // namespace

std::string model_term(const Model& model) {
  Checksum checksum;
  checksum.add(settings_text(model.config));
  for (const TensorSpec& spec : model.tensors) {
    add_rows(checksum, model, spec, {0, spec.rows() / 2, spec.rows() - 1}, 1);
  }
  model.source->release_pages();
  return checksum.hex();
}

std::string small_tensors_term(const Model& model) {
  constexpr Index small_bytes = 1 << 20;
  Checksum checksum;
  for (const TensorSpec& spec : model.tensors) {
    if (spec.bytes() > small_bytes) continue;
    add_rows(checksum, model, spec, {0}, spec.rows());
    model.source->release_pages();
  }
  return checksum.hex();
}

std::string files_term(const Path& path) {
  Checksum checksum;
  for (const Path& name : path.empty() ? std::vector<Path>() : safetensors_in(path)) {
    const MappedFile file(name);
    for (auto rest = file.bytes(); !rest.empty(); file.release_pages()) {
      const auto piece = rest.first(std::min(std::ssize(rest), converter::piece_bytes));
      checksum.add(piece);
      rest = rest.subspan(piece.size());
    }
  }
  return checksum.hex();
}

std::string text_term(const std::string& text) {
  Checksum checksum;
  checksum.add(text);
  return checksum.hex();
}

}  // namespace step5::resume
