foreach(name schedule)
  add_executable(${name}_test ${name}_test.cpp)
  target_link_libraries(${name}_test PRIVATE bucketline_schedule)
endforeach()
