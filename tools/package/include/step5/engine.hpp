// Runs the model on one of the project's back ends. Link step5::conformance.
//
//   const step5::Model model = step5::open_model("synth:mini");
//   const std::vector<float> logits = step5::make_engine(step5::Backend::cpu, model)->feed(tokens);
//
// Give feed() a TapSink to see the values inside the model.
#pragma once

#include "conformance/backends.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
