// A checkpoint as a GGUF of llama.cpp's architecture step35, which is Step-5 without its indexer.
#pragma once

#include "ref_cpu/checkpoint/model.hpp"

namespace step5::llama {

/// A server also needs a vocabulary, which is made up.
enum class Reader { library, server };

/// The file types that `write_gguf` takes, as llama-quantize spells them.
std::vector<std::string> weight_types();

/// The file appears whole or not at all. An InputError if step35 cannot express the config.
void write_gguf(const Model& model, const std::string& weight_type, Reader reader,
                const Path& path);

}  // namespace step5::llama
