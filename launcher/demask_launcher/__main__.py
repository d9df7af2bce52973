from demask_launcher.cli import main

main(prog_name="demask")
