// A counter in a file. Go makes its own system calls, whether it is a program or a library.
package main

import "C"

import (
	"fmt"
	"os"
)

func must(err error) {
	if err != nil {
		panic(err)
	}
}

//export advance
func advance() C.long {
	must(os.MkdirAll("go", 0o700))
	file, err := os.OpenFile("go/counter", os.O_RDWR|os.O_CREATE, 0o600)
	must(err)
	defer file.Close()
	count := 0
	fmt.Fscan(file, &count)
	count++
	_, err = file.WriteAt([]byte(fmt.Sprintf("%8d", count)), 0)
	must(err)
	must(file.Sync())
	return C.long(count)
}

func main() {
	fmt.Println(advance())
}
