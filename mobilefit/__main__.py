from mobilefit.cli import main

main()
