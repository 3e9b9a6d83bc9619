# The tests' own code is not worth a long compile.
add_compile_options(-O1)

# The stand-in takes the place of bucketline_cuda_device: the runtime, NCCL and the launch wrapper
# are its own, while the kernels are the real source, compiled as C++.
file(GLOB stand_in CONFIGURE_DEPENDS stand_in/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/kernels/*.cu)
add_library(cuda_stand_in STATIC ${stand_in} ${kernels})
target_include_directories(cuda_stand_in BEFORE PRIVATE stand_in/include PUBLIC stand_in)
target_include_directories(cuda_stand_in SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(cuda_stand_in PUBLIC bucketline_base)
# A GPU faults on a misaligned vector, which an x86 processor would let pass.
set(checks -fsanitize=alignment,bounds,shift,signed-integer-overflow,float-cast-overflow)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "${checks};-fno-sanitize-recover=all;-fno-strict-aliasing;-Wno-unknown-pragmas")
target_link_options(cuda_stand_in PUBLIC ${checks})

add_library(cuda_test_values STATIC values.cpp)
target_include_directories(cuda_test_values PUBLIC ../native)
target_link_libraries(cuda_test_values PUBLIC bucketline_cuda bucketline_kernels)

# These two are also linked with the real runtime, for `make gpu-check`.
foreach(name kernel_test kernel_bench)
  add_library(${name}_code OBJECT ${name}.cpp)
  target_link_libraries(${name}_code PUBLIC cuda_test_values)
  add_executable(${name}_on_stand_in)
  target_link_libraries(${name}_on_stand_in PRIVATE ${name}_code cuda_test_values bucketline_cuda cuda_stand_in)
  if(TARGET bucketline_cuda_device)
    add_executable(${name}_on_gpu)
    target_link_libraries(${name}_on_gpu PRIVATE ${name}_code cuda_test_values bucketline_cuda bucketline_cuda_device)
  endif()
endforeach()

if(TARGET test_main)
  add_executable(executor_test results_test.cpp ordering_test.cpp failure_test.cpp routing_test.cpp
                               peer_test.cpp staging_test.cpp gpu_job.cpp trial.cpp)
  target_link_libraries(executor_test PRIVATE cuda_test_values bucketline_cuda bucketline_host
                                              cuda_stand_in test_main)
endif()

# The real bindings on the stand-in. Nothing installs it.
if(BUCKETLINE_PYTHON)
  pybind11_add_module(bindings_on_stand_in NO_EXTRAS stand_in_controls.cpp
                      $<TARGET_OBJECTS:bucketline_cuda_bindings>)
  set_target_properties(bindings_on_stand_in PROPERTIES OUTPUT_NAME _cuda)
  target_include_directories(bindings_on_stand_in SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
  target_link_libraries(bindings_on_stand_in PRIVATE bucketline_cuda bucketline_bindings cuda_stand_in)
endif()
