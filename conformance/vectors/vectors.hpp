// Checks one kernel at a time: take a case, run the kernel on its inputs, and have the output
// judged. docs/vectors.md lists each op's inputs. Link step5_vectors.
//
// Whatever cannot be used, such as an unknown name or a tensor of the wrong shape, throws an
// InputError, which is a std::runtime_error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "conformance/verdict.hpp"
#include "ref_cpu/formats/dtype.hpp"

namespace step5 {
struct Profile;  // from read_profile() in <step5/check.hpp>
}

namespace step5::vectors {

/// Row-major and little-endian.
struct Tensor {
  DType type = DType::f32;
  std::vector<Index> shape;
  std::vector<std::byte> bytes;

  /// A cache or a stack of experts is given in part. Its whole first axis is `extent` long, and
  /// `rows`, ascending, says where each given row belongs. Both are unset in a whole tensor.
  std::vector<Index> rows;
  Index extent = 0;

  /// Rounds the values to F32, BF16 or E4M3.
  static Tensor of(DType type, std::vector<Index> shape, std::span<const float> values);
  static Tensor of(std::vector<Index> shape, std::span<const std::int32_t> values);

  Index elements() const;
  std::vector<float> floats() const;
  std::vector<std::int32_t> integers() const;
};

/// A tensor at its whole extent, with zeros between the given rows. Only the given rows take
/// memory, so a cache of gigabytes costs address space alone.
class Buffer {
 public:
  explicit Buffer(const Tensor& tensor);

  std::span<const std::byte> bytes() const { return bytes_; }
  template <class Element>
  const Element* as() const {
    return reinterpret_cast<const Element*>(bytes_.data());
  }

 private:
  std::shared_ptr<void> mapping_;
  std::span<const std::byte> bytes_;
};

/// One call of one op. Take it from make_case(), or fill it with inputs of your own.
struct Case {
  std::string op;
  std::map<std::string, double> settings;
  std::map<std::string, Tensor> inputs;
  std::string id;       ///< such as "swiglu/small/clamps"
  std::string purpose;  ///< what is hard about it

  const Tensor& input(const std::string& name) const;
  float number(const std::string& setting) const;
  Index count(const std::string& setting) const;
};

// Cases.

/// The ops that every port has.
std::vector<std::string> op_names();
/// A selection has these only if a pattern starts with the name, or with a part of it.
std::vector<std::string> optional_op_names();

struct Selection {
  /// Ops, or patterns for ids such as "*/real/offsets-*". Empty for all.
  std::vector<std::string> patterns;
  /// "small" has the shapes of the `mini` fixture and "real" those of the release; "all" is both.
  /// "quick" is the small cases, and the few real ones that a DSA port must not skip.
  std::string size = "all";
  /// A checkpoint folder or synth:FIXTURE. Its shapes make the size "custom", in place of `size`.
  std::string model;
  std::uint64_t seed = 1;
};

/// Never empty: a pattern that selects nothing is an error.
std::vector<std::string> case_ids(const Selection& selection);

std::string purpose_of(const std::string& id);

/// Of `selection`, only the seed and the model matter.
Case make_case(const std::string& id, const Selection& selection = {});

// Judging.

/// The reference's output. It also tells the type and the shape that a kernel should give.
Tensor expected_output(const Case& problem);

struct Result {
  enum class Status { judged, missing, unreadable };

  std::string id;
  std::string purpose;
  Status status = Status::judged;
  Verdict verdict = Verdict::wrong;  ///< `wrong` too for an output that could not be judged
  std::string detail;                ///< the worst element of the first failing row, in words

  std::vector<Index> failing_rows;  ///< along the output's first axis
  /// Where that element is. For a choice: the row, and for regions the group; `expected` is then an
  /// id that was left out and `found` one that was taken.
  std::vector<Index> element;
  double expected = 0;
  double found = 0;
  double bound = 0;
  double relative_error = 0;
  std::vector<std::string> pattern;
  std::vector<std::string> causes;  ///< ids from docs/faults.md that give this output, best first
  std::string freedom;  ///< a conformant reading that the kernel follows, if not the reference's

  bool passes(Verdict required = Verdict::conformant) const { return verdict <= required; }
  /// The verdict, and a few labelled lines about a failure.
  std::string text() const;
};

std::ostream& operator<<(std::ostream& stream, const Result& result);

/// `output` may have any float type, or for a choice any integer type.
Result judge(const Case& problem, const Tensor& output);
Result judge(const Case& problem, std::span<const float> output);
Result judge(const Case& problem, std::span<const std::int32_t> output);
/// For a kernel that departs from the specification on purpose.
Result judge(const Case& problem, const Tensor& output, const Profile& profile);

using Kernel = std::function<Tensor(const Case&)>;

/// One of the project's back ends: scalar, cpu, cuda or cuda-emulated.
Kernel backend_kernel(const std::string& backend);

// Folders, for kernels in other programs.

/// Told of each case before work on it starts.
using Progress = std::function<void(const std::string& id, Index done, Index total)>;

struct WriteOptions {
  bool raw = false;           ///< a .bin file for each tensor, in place of safetensors
  bool with_expected = true;  ///< judging does not need the expected outputs
  Progress progress;
};

/// `folder` must be new, empty or written by this function. Returns the cases' ids.
std::vector<std::string> write_vectors(const Selection& selection,
                                       const std::filesystem::path& folder,
                                       const WriteOptions& options = {});

/// A folder that write_vectors() made. A case's output is `ID/output.safetensors`, `.npy` or `.bin`
/// under `outputs`, which may be the folder itself.
class Folder {
 public:
  /// `patterns` narrows the cases down, as in a Selection.
  explicit Folder(const std::filesystem::path& path, const std::vector<std::string>& patterns = {});

  const std::vector<std::string>& ids() const { return ids_; }
  /// The cases that the patterns left out.
  Index left_out() const;
  Case read(const std::string& id) const;

  /// Runs the kernel on each case, and writes its outputs.
  void answer(const Kernel& kernel, const std::filesystem::path& outputs) const;
  /// One result for each case, whether or not its output is there.
  std::vector<Result> check(const std::filesystem::path& outputs,
                            const Progress& progress = {}) const;
  std::vector<Result> check_with(const Profile& profile, const std::filesystem::path& outputs,
                                 const Progress& progress = {}) const;

 private:
  struct Manifest;

  std::shared_ptr<const Manifest> manifest_;
  std::vector<std::string> ids_;
};

/// The worst verdict; `wrong` when there are no results.
Verdict verdict_of(const std::vector<Result>& results);

// `required` is the worst verdict that passes.
std::string terminal_report(const std::vector<Result>& results, Verdict required, bool verbose);
std::string json_report(const std::vector<Result>& results, Verdict required);

}  // namespace step5::vectors
