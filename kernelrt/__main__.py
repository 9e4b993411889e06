from kernelrt.cli import main

main(prog_name="kernelrt")
