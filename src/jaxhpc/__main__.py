from jaxhpc.cli import main

main()
