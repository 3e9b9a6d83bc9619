# The executor. It leaves the CUDA runtime, the kernels and NCCL's loader to whoever links it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "nccl/library.cpp$")
add_library(bucketline_cuda STATIC ${sources})
target_include_directories(bucketline_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(bucketline_cuda PUBLIC bucketline_schedule bucketline_transport)

if(BUCKETLINE_PYTHON)
  string(REGEX REPLACE "-real|-virtual" "" architectures "${CMAKE_CUDA_ARCHITECTURES}")
  list(REMOVE_DUPLICATES architectures)
  list(JOIN architectures " " architectures)
  add_library(bucketline_cuda_bindings OBJECT ../bindings/cuda.cpp)
  target_compile_definitions(bucketline_cuda_bindings
                             PRIVATE BUCKETLINE_ARCHITECTURES="${architectures}")
  target_link_libraries(bucketline_cuda_bindings PUBLIC bucketline_cuda bucketline_bindings)
endif()

# The host's sanitizers mean nothing to nvcc. Such a build runs the kernels on the stand-in only.
if(BUCKETLINE_SANITIZE)
  return()
endif()

# The runtime is linked statically, so that the module imports on a machine without a driver.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
add_library(bucketline_cuda_device STATIC ${kernels} nccl/library.cpp)
target_link_libraries(bucketline_cuda_device
                      PUBLIC bucketline_base CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_options(bucketline_cuda_device PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
if(BUCKETLINE_TESTS)
  # The tests read the PTX that --keep leaves.
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/ptx)
  set(keep --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR}/ptx)
  target_compile_options(bucketline_cuda_device PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${keep}>")
endif()
if(BUCKETLINE_STRICT)
  set(strict -Werror=all-warnings -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
  target_compile_options(bucketline_cuda_device PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${strict}>")
endif()

if(BUCKETLINE_PYTHON)
  pybind11_add_module(_cuda NO_EXTRAS $<TARGET_OBJECTS:bucketline_cuda_bindings>)
  target_link_libraries(_cuda PRIVATE bucketline_cuda bucketline_bindings bucketline_cuda_device)
  # Torch has a CUDA runtime of its own, and neither may bind to the other's functions.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS _cuda LIBRARY DESTINATION bucketline COMPONENT cuda)
  add_dependencies(extensions _cuda)
endif()
