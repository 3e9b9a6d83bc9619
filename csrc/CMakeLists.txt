# Each folder is a library, and links only to what it may depend on.
function(bucketline_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(bucketline_${name} STATIC ${sources})
  target_include_directories(bucketline_${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(bucketline_${name} PUBLIC ${ARGN})
endfunction()

bucketline_layer(base Threads::Threads)
bucketline_layer(schedule bucketline_base)

if(BUCKETLINE_PYTHON)
  add_library(bucketline_bindings STATIC bindings/errors.cpp bindings/tensors.cpp)
  target_link_libraries(bucketline_bindings PUBLIC bucketline_base pybind11::module)
endif()
