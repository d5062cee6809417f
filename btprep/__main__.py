from btprep.cli import main

main()
