#include "tools/cli/image_options.hpp"

namespace step5 {

void ImageOptions::declare(Command& command) {
  command
      .add("--image-rows", files,
           "Rows for the prompt's placeholders, or traces of the tower, in order")
      .value("FILE,...");
}

std::optional<ImageInput> ImageOptions::rows(const Path& token_file) const {
  if (!files.empty()) return read_image_rows({files.begin(), files.end()});
  if (token_file.extension() != ".safetensors" ||
      SafetensorsFile(token_file).find(image_rows_name) == nullptr)
    return {};
  return read_image_rows({token_file});
}

}  // namespace step5
