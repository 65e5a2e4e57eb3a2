add_library(step5_cpu
  base/file.cpp base/json.cpp base/parallel.cpp base/scratch.cpp
  formats/dtype.cpp formats/math64.cpp
  checkpoint/config.cpp checkpoint/model.cpp checkpoint/safetensors.cpp checkpoint/shards.cpp
  checkpoint/weight.cpp
  model/engine.cpp model/host_engine.cpp model/positions.cpp model/taps.cpp
  scalar/attention.cpp scalar/elementwise.cpp scalar/indexer.cpp scalar/norms.cpp
  scalar/products.cpp scalar/rope.cpp scalar/routing.cpp scalar/scalar.cpp
  vector/attention.cpp vector/cpu.cpp vector/linear.cpp vector/product.cpp vector/summaries.cpp)
target_include_directories(step5_cpu PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(step5_cpu
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE OpenMP::OpenMP_CXX)

# A fused multiply-add that the source does not ask for would change the bits. The other two flags
# change no value; they only let loops over floats be vectorised.
set(exact_arithmetic -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_compile_options(step5_cpu PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${exact_arithmetic}>")

function(step5_add_panel_kernel name)
  add_library(step5_${name} OBJECT vector/panel.cpp)
  target_include_directories(step5_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(step5_${name} PRIVATE STEP5_KERNEL=${name})
  target_compile_options(step5_${name} PRIVATE ${exact_arithmetic} ${ARGN})
  set_target_properties(step5_${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(step5_cpu PRIVATE $<TARGET_OBJECTS:step5_${name}>)
endfunction()

step5_add_panel_kernel(portable_kernel)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  step5_add_panel_kernel(avx2_kernel -mavx2 -mfma)
  step5_add_panel_kernel(avx512_kernel -mavx512bw -mavx512vl -mfma)
endif()

add_library(step5_text
  text/added_tokens.cpp text/argument_types.cpp text/bpe.cpp text/chat.cpp text/chat_reader.cpp
  text/generation.cpp text/json_lines.cpp text/reply.cpp text/reply_parser.cpp text/splitter.cpp
  text/tokenizer.cpp text/tokenizer_spec.cpp text/unicode_twins.cpp text/utf8.cpp text/value.cpp
  text/value_reader.cpp)
target_link_libraries(step5_text PUBLIC step5_cpu PRIVATE PkgConfig::pcre2)
target_compile_options(step5_text PRIVATE -O2)

step5_add_tests(ref_cpu step5_fixtures)
