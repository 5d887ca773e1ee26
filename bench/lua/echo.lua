return { echo = function(...) return ... end }
