# Decides whether the GPU path is built, and sets BUCKETLINE_HAS_CUDA. Included at the top level,
# since a language must be enabled above every target that uses it.
set(BUCKETLINE_CUDA AUTO CACHE STRING "Build the GPU path: ON, OFF, or AUTO for wherever nvcc is")
set_property(CACHE BUCKETLINE_CUDA PROPERTY STRINGS AUTO ON OFF)
if(NOT BUCKETLINE_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "BUCKETLINE_CUDA must be AUTO, ON or OFF; got '${BUCKETLINE_CUDA}'")
endif()

set(BUCKETLINE_HAS_CUDA OFF)
if(BUCKETLINE_CUDA STREQUAL "OFF")
  return()
endif()

macro(bucketline_go_without_cuda reason)
  if(BUCKETLINE_CUDA STREQUAL "ON")
    message(FATAL_ERROR "BUCKETLINE_CUDA is ON, but ${reason}")
  endif()
  message(STATUS "Building without the GPU path: ${reason}")
  return()
endmacro()

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  set(bucketline_nvcc $ENV{CUDACXX})
elseif(CMAKE_CUDA_COMPILER)
  set(bucketline_nvcc ${CMAKE_CUDA_COMPILER})
else()
  find_program(bucketline_nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT bucketline_nvcc)
  bucketline_go_without_cuda("nvcc was not found; put it on PATH or set CUDACXX")
endif()

# This rules out an nvcc before 12, and one that refuses the host's compiler.
file(WRITE ${CMAKE_BINARY_DIR}/probe.cu "")
execute_process(
  COMMAND ${bucketline_nvcc} -std=c++20 -ccbin ${CMAKE_CXX_COMPILER} -E probe.cu
  WORKING_DIRECTORY ${CMAKE_BINARY_DIR} RESULT_VARIABLE bucketline_refused
  OUTPUT_QUIET ERROR_VARIABLE bucketline_complaint)
if(bucketline_refused)
  string(REGEX REPLACE "[\";\\\\]" " " bucketline_complaint "${bucketline_complaint}")
  bucketline_go_without_cuda("${bucketline_nvcc} cannot compile C++20: ${bucketline_complaint}")
endif()

# Code for one generation also runs on its later minor versions, and the last one's PTX on all that
# follow.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND ${bucketline_nvcc} --list-gpu-code OUTPUT_VARIABLE bucketline_known)
  set(CMAKE_CUDA_ARCHITECTURES "")
  foreach(number 75 80 90 100 120)
    if(bucketline_known MATCHES "sm_${number}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${number}-real)
      set(bucketline_newest ${number})
    endif()
  endforeach()
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^${bucketline_newest}-real" ${bucketline_newest})
endif()

set(CMAKE_CUDA_COMPILER ${bucketline_nvcc})
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Targets link the runtime by name, so that the tests can put a stand-in in its place.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(BUCKETLINE_HAS_CUDA ON)
