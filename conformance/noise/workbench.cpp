#include "conformance/noise/workbench.hpp"

#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

constexpr Index staged_floats = Index{1} << 23;

bool is_evenly_spaced(const Value& value) {
  for (Index row = 1; row < value.size(); ++row) {
    if (value.rows[row] != value.rows[row - 1] + value.width) return false;
  }
  return true;
}

}  // namespace

Value Value::select(const Positions& wanted) const {
  if (wanted == positions && size() > 0) return *this;
  Value chosen{.width = width, .owners = owners, .is_on_host = is_on_host};
  chosen.positions.reserve(std::min(wanted.size(), positions.size()));
  chosen.rows.reserve(chosen.positions.capacity());
  auto next = positions.begin();
  for (const Index position : wanted) {
    if (next == positions.end()) break;
    if (*next < position) next = std::lower_bound(next, positions.end(), position);
    if (next == positions.end() || *next != position) continue;
    chosen.positions.push_back(position);
    chosen.rows.push_back(rows[next++ - positions.begin()]);
  }
  if (chosen.positions.empty()) chosen.owners.clear();
  return chosen;
}

void Value::merge(const Value& other) {
  if (other.size() == 0) return;
  Value all{united(positions, other.positions), {}, other.width, owners, other.is_on_host};
  Index ours = 0;
  Index theirs = 0;
  for (const Index position : all.positions) {
    const bool is_ours = ours < size() && positions[ours] == position;
    all.rows.push_back(is_ours ? rows[ours++] : other.rows[theirs]);
    if (theirs < other.size() && other.positions[theirs] == position) ++theirs;
  }
  all.owners.insert(all.owners.end(), other.owners.begin(), other.owners.end());
  *this = std::move(all);
}

fp32::Rounding rounding_of(oracle::Format format) {
  return {format.digits, format.min_exponent, static_cast<float>(format.saturation)};
}

Value Workbench::blank(const Positions& positions, Index width) {
  const fp32::Block block = machine_.allocate(std::ssize(positions) * width * Index{sizeof(float)});
  Value value{positions, std::vector<const float*>(positions.size()), width, {block}};
  for (Index row = 0; row < value.size(); ++row) {
    value.rows[row] = fp32::data_of<float>(block) + row * width;
  }
  return value;
}

Value Workbench::upload(const Rows& rows) {
  Value value = blank(rows.positions(), rows.width());
  if (rows.size() > 0) machine_.write(value.data(), std::as_bytes(rows.values()));
  return value;
}

Value Workbench::upload(const Positions& positions, Index width,
                        const std::function<void(const Positions&, std::span<float>)>& fill) {
  Value value = blank(positions, width);
  const Index slab_rows = ceil_div(staged_floats, std::max<Index>(width, 1));
  const Index piece_rows = ceil_div(slab_rows, 256);
  Index done = 0;
  for (const Positions& slab : in_blocks(positions, slab_rows)) {
    staging_.resize(std::max(staging_.size(), slab.size() * width));
    const std::vector<Positions> pieces = in_blocks(slab, piece_rows);
    parallel_for(std::ssize(pieces), [&](Index i) {
      fill(pieces[i],
           std::span(staging_).subspan(i * piece_rows * width, pieces[i].size() * width));
    });
    machine_.write(value.data() + done * width,
                   std::as_bytes(std::span(staging_).first(slab.size() * width)));
    done += std::ssize(slab);
  }
  return value;
}

Value Workbench::keep(Rows rows) {
  const auto kept = std::make_shared<const Rows>(std::move(rows));
  Value value{kept->positions(), {}, kept->width(), {kept}, true};
  for (Index row = 0; row < kept->size(); ++row) value.rows.push_back((*kept)[row].data());
  return value;
}

Value Workbench::packed(const Value& value) {
  if (is_evenly_spaced(value)) return value;
  Value copy = blank(value.positions, value.width);
  run(fp32::Settle{parts(value, value.width), copy.data()}, value.size());
  return copy;
}

Rows Workbench::download(const Value& value) {
  Rows rows(value.positions, value.width);
  if (value.is_on_host) {
    for (Index row = 0; row < value.size(); ++row)
      std::copy_n(value.rows[row], value.width, rows[row].begin());
  } else if (value.size() > 0) {
    machine_.read(packed(value).data(), std::as_writable_bytes(rows.values()));
  }
  return rows;
}

fp32::Source Workbench::source(const Value& value) {
  if (value.size() == 0) return {};
  lent_.insert(lent_.end(), value.owners.begin(), value.owners.end());
  if (is_evenly_spaced(value)) return {value.rows.front(), value.width};
  return {.table = lend(value.rows)};
}

fp32::Parts Workbench::parts(const Value& value, Index width) {
  return {source(value), static_cast<int>(width), static_cast<int>(value.width / width)};
}

fp32::Weights Workbench::weights(const ExpertStack& stack, Index matrix, int variety,
                                 const std::function<oracle::ScaleGrid()>& grid) {
  const std::pair key{Key{stack.values.source, stack.values.spec.name, matrix}, variety};
  auto found = scales_.find(key);
  if (found == scales_.end()) found = scales_.emplace(key, uploaded(grid())).first;
  return scaled(stack, matrix, found->second);
}

fp32::Weights Workbench::weights(const ExpertStack& stack, Index matrix,
                                 const oracle::ScaleGrid& grid) {
  const Scales scales = uploaded(grid);
  lent_.push_back(scales.block);
  return scaled(stack, matrix, scales);
}

Workbench::Scales Workbench::uploaded(oracle::ScaleGrid grid) {
  const bool is_unit = grid.scales == std::vector{1.0F};
  return {is_unit ? nullptr : machine_.upload(grid.scales), std::move(grid)};
}

fp32::Weights Workbench::scaled(const ExpertStack& stack, Index matrix, const Scales& scales) {
  const Key key{stack.values.source, stack.values.spec.name, matrix};
  const auto held = matrices_.find(key);
  const fp32::Loaded loaded = held != matrices_.end() ? held->second : machine_.load(stack, matrix);
  if (held == matrices_.end() && matrix_bytes_ + loaded.bytes <= machine_.budget() / 5 * 3) {
    matrices_.emplace(key, loaded);
    matrix_bytes_ += loaded.bytes;
  } else if (held == matrices_.end()) {
    lent_.push_back(loaded.block);
    lent_bytes_ += loaded.bytes;
  }

  const auto& [block, layout] = scales;
  return {.data = fp32::data_of<std::byte>(loaded.block),
          .type = loaded.type,
          .output_stride = stack.values.spec.columns(),
          .swaps_pairs = layout.swaps_pairs,
          .scales = fp32::data_of<float>(block),
          .scale_output_stride = static_cast<int>(layout.output_stride),
          .scale_depth_stride = static_cast<int>(layout.input_stride)};
}

void Workbench::run(const fp32::Task& task, Index items) {
  machine_.run(task, items);
  end_loans();
}

void Workbench::multiply(const fp32::Batch& batch) {
  machine_.multiply(batch);
  end_loans();
}

void Workbench::end_loans() {
  lent_.clear();
  lent_bytes_ = 0;
}

void Workbench::drop_weights() {
  matrices_.clear();
  scales_.clear();
  matrix_bytes_ = 0;
}

}  // namespace step5::noise
