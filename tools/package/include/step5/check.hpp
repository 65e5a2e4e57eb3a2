// Judges a port's trace. Link step5::conformance.
//
//   const step5::Model model = step5::open_model("synth:mini");
//   const step5::Report report = step5::check(model, step5::Trace(path, model.config));
//   std::cout << step5::terminal_report(report, step5::Verdict::conformant, false);
//
// CheckOptions takes a profile from read_profile(). diff() compares two runs bit for bit.
#pragma once

#include "conformance/backends.hpp"
#include "conformance/check.hpp"
#include "conformance/diff.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
