#include "golden/images.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {
namespace {

Rows patches_of(const ImageInput& tile, const Config& config) {
  const Index patch = config.parts.tower.patch;
  const Index side = config.grid * patch;
  if (!tile.is_tile() || tile.side() != side) {
    throw InputError("{} is {}, expected pixels of [3, {}, {}]", tile.origin,
                     tile.spec().describe(), side, side);
  }
  Rows rows(position_range(0, config.max_positions), config.parts.tower.patch_values());
  for (Index n = 0; n < rows.size(); ++n) {
    for (Index line = 0; line < TowerConfig::channels * patch; ++line) {
      const Index y = line / patch * side + n / config.grid * patch + line % patch;
      std::copy_n(&tile.values[y * side + n % config.grid * patch], patch, &rows[n][line * patch]);
    }
  }
  return rows;
}

}  // namespace

bool ImageInput::agrees_with(const ImageInput& other) const {
  return name == other.name && shape == other.shape &&
         std::ranges::equal(values, other.values, [](float a, float b) { return bf(a) == bf(b); });
}

ImageInput image_from(const SafetensorsFile& file, const StoredTensor& tensor, std::string name) {
  const TensorSpec& spec = tensor.spec;
  ImageInput image{std::move(name),
                   spec.shape,
                   {},
                   fmt::format("{}: tensor {}", file.path().string(), printable(spec.name))};
  Shape& shape = image.shape;
  if (!image.is_tile()) shape = {spec.rows(), spec.columns()};
  if (shape.size() == 4 && shape[0] == 1) shape.erase(shape.begin());
  const bool is_square =
      shape.size() == 3 && shape[0] == TowerConfig::channels && shape[1] == shape[2];
  if (!is_float(spec.type) || (image.is_tile() && !is_square)) {
    throw InputError(
        "{} is {}, expected {}", image.origin, spec.describe(),
        image.is_tile() ? "one normalised tile, as floats of [3, side, side]" : "a float type");
  }
  image.values = tensor.floats();
  if (std::ranges::all_of(image.values, [](float x) { return is_finite(bf(x)); })) return image;
  throw InputError("{} has a NaN or an infinity, expected finite values", image.origin);
}

ImageInput read_tile(const Path& path) {
  const SafetensorsFile file(path);
  return image_from(file, file.at(pixels_name), pixels_name);
}

ImageInput read_image_rows(const std::vector<Path>& paths) {
  std::optional<ImageInput> all;
  for (const Path& path : paths) {
    const SafetensorsFile file(path);
    const StoredTensor* of_tower = file.find(TapId{0, Tap::vision_image_rows}.name());
    const ImageInput more = image_from(
        file, of_tower != nullptr ? *of_tower : file.at(image_rows_name), image_rows_name);
    if (!all) {
      all = more;
    } else if (more.shape[1] == all->shape[1]) {
      all->shape[0] += more.shape[0];
      all->values.insert(all->values.end(), more.values.begin(), more.values.end());
    } else {
      throw InputError("{} is {} wide, expected {} as in the files before it", more.origin,
                       more.shape[1], all->shape[1]);
    }
  }
  return all.value();
}

ImageInput random_tile(Seed seed, Index pixels) {
  return {pixels_name,
          {TowerConfig::channels, pixels, pixels},
          random_image_values(seed, TowerConfig::channels * pixels * pixels),
          "the random tile"};
}

ImageInput random_image_rows(Seed seed, const Config& config, std::span<const Token> tokens) {
  const Index rows = std::ranges::count(tokens, config.parts.image_token);
  return {image_rows_name,
          {rows, config.hidden},
          random_image_values(seed, rows * config.hidden),
          "the random image rows"};
}

std::optional<ImageInput> rows_for(ImageInput rows, const Config& config,
                                   std::span<const Token> tokens) {
  rows.shape[0] = std::min(rows.shape[0], std::ranges::count(tokens, config.parts.image_token));
  rows.values.resize(rows.shape[0] * rows.shape[1]);
  return rows.values.empty() ? std::nullopt : std::optional(std::move(rows));
}

void write_image(const ImageInput& image, const Path& path) {
  SafetensorsWriter file(path, {image.spec()});
  file.append(image.name, image.values);
  file.commit();
}

Rows placed(const ImageInput& image, const Config& config, std::span<const Token> tokens) {
  if (config.is_tower()) return patches_of(image, config);
  if (image.is_tile())
    throw InputError("{} is a tile for the vision tower, expected tokens for the text model",
                     image.origin);
  Positions placeholders = position_range(0, std::ssize(tokens));
  std::erase_if(placeholders, [&](Index at) { return tokens[at] != config.parts.image_token; });
  if (image.shape[1] != config.hidden)
    throw InputError("{} is {} wide, expected {}", image.origin, image.shape[1], config.hidden);
  if (image.shape[0] != std::ssize(placeholders)) {
    throw InputError("{} gives {} image rows, expected one for each of the {} placeholders (id {})",
                     image.origin, image.shape[0], placeholders.size(), config.parts.image_token);
  }
  Rows rows(placeholders, config.hidden);
  std::ranges::copy(image.values, rows.values().begin());
  return rows;
}

TraceWriter::TraceWriter(const Path& path, std::vector<TensorSpec> taps, const Config& config,
                         std::span<const Token> tokens, const std::optional<ImageInput>& image)
    : SafetensorsWriter(path, [&] {
        if (!config.is_tower())
          taps.insert(taps.begin(), {"tokens", DType::i32, {std::ssize(tokens)}});
        if (image) taps.push_back(image->spec());
        return taps;
      }()) {
  if (!config.is_tower()) append("tokens", std::as_bytes(tokens));
  if (image) append(image->name, image->values);
}

std::vector<Token> patch_numbers(const Config& config) {
  std::vector<Token> numbers(config.max_positions);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace step5
