from fencekernel.cli import main

main()
