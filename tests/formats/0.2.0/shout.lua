io.write(arg[1], " ", io.read("a"):upper())
