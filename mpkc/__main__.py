from mpkc.cli import main

main(prog_name="mpkc")
